"""Sizes drawn at random, so that no figure depends on a size that the code was tuned to."""

import math

import numpy as np

SPREAD = 3


class Sizes:
    """Each size is log-uniform, from a third of its nominal value to three times that value."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def near(self, nominal: int) -> int:
        return max(1, round(nominal * SPREAD ** self._rng.uniform(-1, 1)))

    def shape(self, *nominal: int) -> tuple[int, ...]:
        """A size for each axis, such that their product is also within the spread."""
        while True:
            sizes = tuple(map(self.near, nominal))
            if 1 / SPREAD <= math.prod(sizes) / math.prod(nominal) <= SPREAD:
                return sizes
