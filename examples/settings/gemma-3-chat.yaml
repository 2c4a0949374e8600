models:
  - name: gemma-3-chat
    source: ~/models/gemma-3-270m-merged # your fine-tune's folder
    weights: float32
