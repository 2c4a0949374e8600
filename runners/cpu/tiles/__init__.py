"""The inner loops of matrix products, one for each format of the weights."""
