"""Turns the logits of a step into the next token of each answer."""
