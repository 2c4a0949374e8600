"""A checkpoint's tensors, whatever computes with them."""
