"""A GGUF file, translated to what the model's Hugging Face folder held: settings, tensors and a tokenizer."""
