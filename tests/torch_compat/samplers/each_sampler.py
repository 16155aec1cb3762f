"""One of every sampler, for the tests that they all share."""

import numpy as np

import jaxsample as js
import torch_compat as tc

SIZE = 53

SAMPLERS = {
    "shuffled": lambda seed=0: tc.RandomSampler(range(SIZE), seed=seed),
    "chained": lambda seed=0: tc.RandomSampler(range(20), num_samples=SIZE, seed=seed),
    "uniform": lambda seed=0: tc.RandomSampler(range(40), True, SIZE, seed=seed),
    "subset": lambda seed=0: tc.SubsetRandomSampler(range(SIZE - 1, -1, -1), seed=seed),
    "weighted": lambda seed=0: tc.WeightedRandomSampler(np.arange(40), SIZE, seed=seed),
    "distinct": lambda seed=0: tc.WeightedRandomSampler(np.arange(60), SIZE, False, seed=seed),
    "balanced": lambda seed=0: tc.BalancedSampler(np.arange(SIZE) ** 2 % 7, seed=seed),
    "class batches": lambda seed=0: tc.BalancedBatchSampler(
        np.arange(40) % 5, 2, 3, SIZE, seed=seed
    ),
    "mixture": lambda seed=0: tc.MixtureSampler([13, 40], [1, 2], seed=seed),
    "buckets": lambda seed=0: tc.BucketBatchSampler([5] * 100 + [10] * 3, 10, seed=seed),
    "prioritized": lambda seed=0: tc.PrioritizedSampler(np.arange(SIZE), seed=seed),
    "stream": lambda seed=0: tc.StreamSampler(js.streams.Shuffled(seed, SIZE)),
}


def order(make, epoch=0):
    sampler = make()
    sampler.set_epoch(epoch)
    return list(sampler)


def interleave(shares):
    """The global order, from each rank's share of it."""
    return [share[i] for i in range(len(shares[0])) for share in shares if i < len(share)]
