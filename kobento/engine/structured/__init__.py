"""Structured output and tool calls, as grammars."""
