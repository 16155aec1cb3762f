"""Markov chains: single steps, prepared chains, paths and hitting times."""
