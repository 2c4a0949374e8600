"""The engine turns requests into text. Nothing here knows of HTTP or BentoML: a model is a folder."""
