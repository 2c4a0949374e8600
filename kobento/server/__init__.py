"""The server turns HTTP requests into the engine's requests, and its answers into HTTP replies."""
