"""This package has what lets a model see: its tower's description, and the cutting of a picture into tiles."""
