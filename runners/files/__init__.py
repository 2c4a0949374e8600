"""Which files make up a model, and how one version of them is read."""
