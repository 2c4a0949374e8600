"""Turns stored weights into the layouts that the tiles read."""
