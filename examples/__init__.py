"""Whole programs. Each runs on its own; the benchmarks also import some to time them."""
