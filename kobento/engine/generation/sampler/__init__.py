"""Samplers turn logits into tokens and log-probabilities."""
