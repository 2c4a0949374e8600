"""The shapes of requests and replies, to the engine's types and back. The server, `LLM` and batches share them."""
