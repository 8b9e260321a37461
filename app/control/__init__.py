"""How a view or a program reaches its node."""
