"""Crossing between torch and JAX."""
