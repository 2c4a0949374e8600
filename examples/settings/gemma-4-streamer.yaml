models:
  - name: google/gemma-4-E2B-it
    source: google/gemma-4-E2B-it
    weights: bfloat16
