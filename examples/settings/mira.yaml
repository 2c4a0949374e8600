# A private repo: set HF_TOKEN. On a GPU, KOBENTO_PARK_SECONDS lets its weights wait in host memory.
models:
  - name: mira-1-large
    source: Bc-AI/Mira
    weights: bfloat16
