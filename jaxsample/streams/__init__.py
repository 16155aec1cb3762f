"""Index streams: pure functions of (seed, epoch, position), for sharding and exact resume."""

from jaxsample._src.numerics.uint64 import Wide
from jaxsample.streams._balanced import Balanced, BalancedBatches
from jaxsample.streams._base import Batch, Stream
from jaxsample.streams._bucketed import BucketBatch, Bucketed
from jaxsample.streams._mixture import Mixture
from jaxsample.streams._settings import Integers, OneOf, Reals
from jaxsample.streams._simple_orders import Sequential, Shuffled, Uniform, Weighted

__all__ = [
    "Balanced",
    "BalancedBatches",
    "Batch",
    "BucketBatch",
    "Bucketed",
    "Integers",
    "Mixture",
    "OneOf",
    "Reals",
    "Sequential",
    "Shuffled",
    "Stream",
    "Uniform",
    "Weighted",
    "Wide",
]
