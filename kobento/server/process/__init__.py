"""This package starts a server, follows its models' files and stops it."""
