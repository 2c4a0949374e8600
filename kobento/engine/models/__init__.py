"""A loaded model holds its inputs, its runner and its core together."""
