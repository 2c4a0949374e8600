"""JLD2 checkpoints and Hugging Face sources, to transformers folders in the Bento model store."""
