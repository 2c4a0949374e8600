"""Reads what a model is from its files, and plans how it is to be held."""
