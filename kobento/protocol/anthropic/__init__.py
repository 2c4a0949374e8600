"""This package has the shapes of Anthropic's Messages API."""
