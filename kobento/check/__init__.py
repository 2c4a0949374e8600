"""This package is `kobento check`, which tells whether a model behaves here as it did in training."""
