"""This package reads a checkpoint's tensors, for whatever computes with them."""
