"""The operations of a step. Each declares its arguments, its tasks and its kernel."""
