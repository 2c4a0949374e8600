"""Kobento's command line and Python client."""

__version__ = "0.1.0"
