"""The public functions and classes that draw from given weights or ranges."""
