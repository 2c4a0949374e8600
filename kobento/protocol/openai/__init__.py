"""This package has OpenAI's shapes, with the extensions that vLLM's clients use."""
