"""Start-up, padding and growth. Run `python -m benchmarks.costs`."""

import functools
import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers.trainer_pt_utils import LengthGroupedSampler

import jaxsample as js
import torch_compat as tc
from benchmarks.harness import seconds
from benchmarks.rows import KEY, random_weights


def start_up():
    def peak_mb():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3  # Linux counts in KB

    for size in 10**9, 10**9 + 7:
        start, before = time.perf_counter(), peak_mb()
        next(iter(tc.RandomSampler(range(size), seed=0)))
        spent, added = time.perf_counter() - start, peak_mb() - before
        print(f"First index of {size}: {spent:.3f} s, {added:+.0f} MB")


def padding():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 100_000).astype(int).clip(1, 4096)

    def report(name, batches):
        shapes = [(len(batch), lengths[batch].max()) for batch in batches]
        tokens = np.prod(shapes, axis=1)
        waste = 1 - lengths.sum() / tokens.sum()
        print(f"| {name} | {waste:.1%} | {len(set(shapes))} | {tokens.max()} |")

    print("\n| Batches | Padding | Distinct shapes | Most tokens in a batch |\n|---|--:|--:|--:|")
    for count in 16, 64:
        sampler = tc.BucketBatchSampler(lengths, 8192, num_buckets=count, seed=0)
        report(f"BucketBatchSampler, {count} buckets, padded to the longest", sampler)
        bounds = np.array([bound for _, bound in sampler.shapes])
        waste = 1 - lengths.sum() / bounds[np.searchsorted(bounds, lengths)].sum()
        most = np.prod(sampler.shapes, axis=1).max()
        print(f"| The same, padded to its `shapes` | {waste:.1%} | {len(bounds)} | {most} |")
    grouped = LengthGroupedSampler(40, lengths=lengths.tolist(), generator=torch.Generator())
    report("LengthGroupedSampler, batches of 40", np.reshape(list(grouped), (-1, 40)))
    report("Shuffled batches of 40", tc.RandomSampler(lengths, seed=0).batched(40))


def growth():
    calls = {
        "categorical, n draws": lambda w: js.categorical(KEY, weights=w, sample_shape=len(w)),
        "AliasTable.build": lambda w: js.AliasTable.build(weights=w),
        "without_replacement, 100": lambda w: js.without_replacement(KEY, 100, weights=w),
        "choice, all n in order": lambda w: js.choice(KEY, len(w), len(w), False, w),
        "permutation": lambda w: js.permutation(KEY, len(w)),
        "resample": lambda w: js.resample(KEY, len(w), weights=w),
        "SumTree.build": lambda w: js.SumTree.build(weights=w),
    }
    print("\n| ns an item | n = 1e5 | 1e6 | 1e7 |\n|---|--:|--:|--:|")
    for name, call in calls.items():
        cells = []
        for size in 10**5, 10**6, 10**7:
            weights = jax.block_until_ready(jnp.asarray(random_weights(size)))
            times = [seconds(functools.partial(call, weights)) for _ in range(8)]
            cells.append(f"{np.median(times[1:]) / size * 1e9:.1f}")
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    start_up()
    padding()
    growth()
