"""OpenAI's routes, and those that vLLM has beside them."""
