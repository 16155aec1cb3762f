"""jaxsample's samplers as torch Samplers and tensor functions."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "torch_compat needs torch: install jaxsample with its extra, jaxsample[torch]", name="torch"
    ) from error

from jaxsample.streams import Integers, OneOf, Reals
from torch_compat import estimators
from torch_compat._bridge.dlpack import to_jax, to_torch
from torch_compat._functional.multinomial import multinomial
from torch_compat._functional.subsets import (
    ancestral_sampling,
    beam_search,
    joint_without_replacement,
    stochastic_beam_search,
    whole_support,
    with_replacement,
    without_replacement,
)
from torch_compat._reading.batching import Item
from torch_compat._samplers.balancing import (
    BalancedBatchSampler,
    BalancedSampler,
    BucketBatchSampler,
    MixtureSampler,
)
from torch_compat._samplers.base import BatchSampler, Sampler
from torch_compat._samplers.basic import (
    DistributedSampler,
    RandomSampler,
    StreamSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torch_compat._samplers.replay import PrioritizedSampler, Segment, SegmentSampler

__all__ = [
    "BalancedBatchSampler",
    "BalancedSampler",
    "BatchSampler",
    "BucketBatchSampler",
    "DistributedSampler",
    "Integers",
    "Item",
    "MixtureSampler",
    "OneOf",
    "PrioritizedSampler",
    "RandomSampler",
    "Reals",
    "Sampler",
    "Segment",
    "SegmentSampler",
    "StreamSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
    "ancestral_sampling",
    "beam_search",
    "estimators",
    "joint_without_replacement",
    "multinomial",
    "stochastic_beam_search",
    "to_jax",
    "to_torch",
    "whole_support",
    "with_replacement",
    "without_replacement",
]
