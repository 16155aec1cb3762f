"""Index streams: pure functions of (seed, epoch, position), for sharding and exact resume."""

from jaxsample._wide import Wide
from jaxsample.streams._base import Batch, Stream
from jaxsample.streams._basic import Sequential, Shuffled, Uniform, Weighted
from jaxsample.streams._settings import Integers, OneOf, Reals

__all__ = [
    "Batch",
    "Integers",
    "OneOf",
    "Reals",
    "Sequential",
    "Shuffled",
    "Stream",
    "Uniform",
    "Weighted",
    "Wide",
]
