"""A loaded model: its inputs, its runner and its core together."""
