"""This package says which files make up a model, reads one version of them, and keeps the cache folder."""
