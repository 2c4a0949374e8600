"""Chooses a runner for a model, and checks it against transformers."""
