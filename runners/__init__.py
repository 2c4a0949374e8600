"""A runner turns a batch of tokens into logits. Nothing here knows of requests, HTTP or BentoML."""
