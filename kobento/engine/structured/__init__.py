"""This package writes structured output and tool calls as grammars, and enforces them."""
