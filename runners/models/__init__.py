"""This package says what a model computes, as data, and has a reader for each family.

Nothing here knows of kernels, or imports torch.
"""
