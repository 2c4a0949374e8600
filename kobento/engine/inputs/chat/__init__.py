"""Turns a conversation into a prompt, through the chat template of its model."""
