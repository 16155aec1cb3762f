"""The sampling methods, as traceable functions of input that has already been read."""
