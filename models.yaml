# The first model is the default and loads at start. The others load on first use.
models:
  - name: smollm2
    source: HuggingFaceTB/SmolLM2-360M-Instruct
  - name: juliagpt-demo
    source: ./demo/best_model.jld2
  - name: juliagpt-philosophy
    source: LisaMegaWatts/JuliaGPT
