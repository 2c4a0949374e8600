name: dense-bias
version: a839b6c4f6deb363
module: ''
labels: {}
options: {}
metadata:
  format_version: 1
  hash: a839b6c4f6deb363d938f4b0a4727ff65b965abd93efaf23b17b4936a823b01d
  kind: juliagpt
  source: /checkpoints/dense-bias/best_model.jld2
  files:
    head_bias.safetensors: 224
    tokenizer.json: 661
    tokenizer_config.json: 51
    model.safetensors: 22216
    config.json: 432
  notes:
  - 'GPT-2-style JuliaGPT under `model_state`: 2 layers, 12 wide, 3 heads, context
    16.'
  - 'Vocabulary: 38 entries, from vocab.json. Prompts are lower-cased.'
  - "LayerNorm epsilon: squared, 1e-10 (--layernorm-epsilon). Flux 0.15 to 0.16.10\
    \ add \u03F5\xB2 to the variance (squared); later versions add \u03F5 (plain)."
  - 'Activation: gelu (--activation). A checkpoint doesn''t record it.'
  - The output head has a bias. Kobento adds it, but transformers' class has no place
    for it, so plain AutoModelForCausalLM gives inexact logits for this model.
  warnings: []
context:
  framework_name: ''
  framework_versions: {}
  bentoml_version: 1.4.40
  python_version: 3.11.7
signatures: {}
api_version: v1
creation_time: '2026-12-25T16:11:24.914755+00:00'
