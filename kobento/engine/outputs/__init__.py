"""This package turns generated tokens into text, thinking and tool calls."""
