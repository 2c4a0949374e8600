"""What a model computes, as data, with one reader for each family. Nothing here knows of kernels, or imports torch."""
