"""This package turns requests into the engine's types, and answers into replies.

The server, `LLM` and batches share it.
"""
