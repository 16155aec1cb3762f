"""Validating and converting arguments, in whatever form users hold them."""
