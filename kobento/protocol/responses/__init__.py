"""This package has the shapes of OpenAI's Responses API."""
