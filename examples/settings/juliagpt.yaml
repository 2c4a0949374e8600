models:
  - name: juliagpt-philosophy
    source: LisaMegaWatts/JuliaGPT
