"""How a server starts, follows its files and stops."""
