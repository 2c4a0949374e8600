"""OpenAI's batch files, answered in this process."""
