"""These are the operations of a step. Each is a NamedTuple of arguments, and a kernel that takes it."""
