"""A batch of tokens in, logits out. Nothing here knows of requests, HTTP or BentoML."""
