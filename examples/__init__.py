"""Whole programs. Each runs on its own; `benchmarks.programs` also imports some to time them."""
