"""This package answers OpenAI's batch files in this process."""
