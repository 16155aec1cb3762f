"""The sampler classes."""
