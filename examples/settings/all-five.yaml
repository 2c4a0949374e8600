# Each model answers its old server's routes. Clients of /v1/chat/completions choose by `model`.
models:
  - name: mira-1-large
    source: Bc-AI/Mira
    weights: bfloat16
    routes: [/v1/chat/completions, /health]
  - name: google/gemma-4-E2B-it
    source: google/gemma-4-E2B-it
    weights: bfloat16
    routes: [/generate]
  - name: juliagpt-philosophy
    source: LisaMegaWatts/JuliaGPT
    aliases: [juliagpt]
  - name: gemma-3-chat
    source: ~/models/gemma-3-270m-merged # your fine-tune's folder
    weights: float32
    routes: [/v1/chat, /]
  - name: google/gemma-2b-it
    source: google/gemma-2b-it
    weights: float32
    routes: [/api/generate, /api/health]
