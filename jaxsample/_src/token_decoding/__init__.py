"""Choosing the tokens of sequences from a model's logits."""
