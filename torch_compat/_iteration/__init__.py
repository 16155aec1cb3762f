"""Turning positions in a sampler's order into the indices and batches that a loader gets."""
