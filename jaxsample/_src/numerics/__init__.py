"""Random bits, and arithmetic that stays precise without 64-bit types."""
