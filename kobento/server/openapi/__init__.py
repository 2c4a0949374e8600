"""This package makes the OpenAPI document that /docs shows."""
