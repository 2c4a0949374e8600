"""This package translates a GGUF file to what its Hugging Face folder held: settings, tensors and a tokenizer."""
