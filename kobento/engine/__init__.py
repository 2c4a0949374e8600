"""Requests in, text out. Nothing here knows of HTTP or BentoML: a model is a folder."""
