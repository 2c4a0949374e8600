"""`kobento check`: whether a model behaves here as it did in training."""
