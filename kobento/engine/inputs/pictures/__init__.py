"""This package takes a conversation's pictures from the files that clients send to tiles in a prompt."""
