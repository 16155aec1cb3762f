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
from torch_compat._bridge.errors import SamplingError
from torch_compat._datasets import ConcatDataset, Subset, random_split
from torch_compat._functional.markov_chain import MarkovChain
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
from torch_compat._functional.transition import transition
from torch_compat._iteration.batching import Item
from torch_compat._samplers.balancing import (
    BalancedBatchSampler,
    BalancedSampler,
    BucketBatchSampler,
    MixtureSampler,
)
from torch_compat._samplers.base import Sampler
from torch_compat._samplers.batch_sampler import BatchSampler
from torch_compat._samplers.distributed import DistributedSampler
from torch_compat._samplers.fixed_order import StreamSampler
from torch_compat._samplers.priorities import PrioritizedSampler
from torch_compat._samplers.segments import Segment, SegmentSampler
from torch_compat._samplers.sequential_and_random import (
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)
from torch_compat._samplers.weighted import WeightedRandomSampler

__all__ = [
    "BalancedBatchSampler",
    "BalancedSampler",
    "BatchSampler",
    "BucketBatchSampler",
    "ConcatDataset",
    "DistributedSampler",
    "Integers",
    "Item",
    "MarkovChain",
    "MixtureSampler",
    "OneOf",
    "PrioritizedSampler",
    "RandomSampler",
    "Reals",
    "Sampler",
    "SamplingError",
    "Segment",
    "SegmentSampler",
    "SequentialSampler",
    "StreamSampler",
    "Subset",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
    "ancestral_sampling",
    "beam_search",
    "estimators",
    "joint_without_replacement",
    "multinomial",
    "random_split",
    "stochastic_beam_search",
    "to_jax",
    "to_torch",
    "transition",
    "whole_support",
    "with_replacement",
    "without_replacement",
]
