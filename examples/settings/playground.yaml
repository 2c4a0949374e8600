# A gated repo: set HF_TOKEN. Add `chat_template: human` for the "Human: ... Assistant:" prompt.
models:
  - name: google/gemma-2b-it
    source: google/gemma-2b-it
    weights: float32
