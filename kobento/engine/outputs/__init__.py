"""From tokens to text, thinking and tool calls."""
