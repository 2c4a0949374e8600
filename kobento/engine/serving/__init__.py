"""Runs the engine on an event loop, with several models, a bounded queue and deadlines."""
