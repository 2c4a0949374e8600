"""The converters turn JLD2, GGUF and Hugging Face sources into entries of the Bento model store."""
