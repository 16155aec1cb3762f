"""Every function and sampler through each interface. Run `python -m benchmarks.interfaces`."""

import itertools
import sys
from functools import partial

import jax
import numpy as np
import torch
from torch.utils import data

import jaxsample as js
import torch_compat as tc
from benchmarks import harness
from benchmarks.calls import BATCH, calls
from benchmarks.peers import KEY
from benchmarks.rows import exhaust, random_weights

TINY, MEDIUM, LARGE = 11, 100_003, 1_000_003
LANES = 7
SECONDS_A_ROUND = 0.05


def is_chosen(name):
    return not sys.argv[1:] or any(part in name for part in sys.argv[1:])


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading(*cells):
    print_row(*cells)
    print(f"|---|{'--:|' * (len(cells) - 1)}")


def medians(ours, peers=()):
    """Our times by name, and the fastest peer's or None."""
    times = harness.medians(ours | dict(enumerate(peers)), SECONDS_A_ROUND)
    return times, min((times[number] for number in range(len(peers))), default=None)


def as_ms(seconds):
    return "-" if seconds is None else f"{float(f'{seconds * 1e3:.2g}'):g}"


def as_ratio(peer, ours):
    return "-" if peer is None else f"{peer / ours:.1f}x"


def eager(call):
    return partial(call.function, KEY, *call.arguments)


def interfaces(call):
    forms = {"eager": eager(call), "jit": partial(jax.jit(call.function), KEY, *call.arguments)}
    # A call that draws is mapped over its key, and any other over all its arguments.
    mapped, axis = call.arguments, None
    if not call.has_key:
        mapped, axis = jax.tree.map(lambda x: jax.numpy.stack([x] * LANES), call.arguments), 0
    over_lanes = jax.jit(jax.vmap(call.function, (0, *[axis] * len(mapped))))
    forms["vmap"] = partial(over_lanes, jax.random.split(KEY, LANES), *mapped)
    return forms | ({"torch": call.in_torch} if call.in_torch else {})


def functions():
    print_heading(
        *("Function", "n = 11", "1e5", "jit", "vmap", "torch", "1e6"),
        *("Speed-up, 1e5", "1e6", "First call, s", "Peak memory, MB"),
    )
    for tiny, medium, large in zip(*map(calls, (TINY, MEDIUM, LARGE)), strict=True):
        if not is_chosen(tiny.name):
            continue
        jax.clear_caches()
        first_call = harness.seconds(eager(medium))
        times, peer = medians(interfaces(medium) | {"tiny": eager(tiny)}, medium.peers)
        large_times, large_peer = medians({"eager": eager(large)}, large.peers)
        spent = times["tiny"], times["eager"], times["jit"], times["vmap"] / LANES
        print_row(
            tiny.name,
            *map(as_ms, (*spent, times.get("torch"), large_times["eager"])),
            as_ratio(peer, times["eager"]),
            as_ratio(large_peer, large_times["eager"]),
            f"{first_call:.1f}",
            f"{harness.planned_bytes(large.function, KEY, *large.arguments) / 1e6:.1f}",
        )


def samplers_over(n):
    """For each of our samplers: how to make it, and how to make torch's nearest one."""
    items, weights = range(n), torch.tensor(random_weights(n))
    labels, lengths = torch.arange(n) % 7, (300 * weights).long() + 1
    for name, make in {
        "SequentialSampler": lambda module: module.SequentialSampler(items),
        "RandomSampler": lambda module: module.RandomSampler(items),
        "RandomSampler, replacement": lambda module: module.RandomSampler(items, True),
        "SubsetRandomSampler": lambda module: module.SubsetRandomSampler(np.arange(n)),
        "WeightedRandomSampler": lambda module: module.WeightedRandomSampler(weights, n),
        "WeightedRandomSampler, distinct": lambda m: m.WeightedRandomSampler(weights, n, False),
        "DistributedSampler, 1 of 3": lambda module: module.DistributedSampler(items, 3, 1),
        "BatchSampler": lambda m: m.BatchSampler(m.RandomSampler(items), BATCH, False),
    }.items():
        yield name, partial(make, tc), partial(make, data)
    weighted = partial(data.WeightedRandomSampler, weights, n)
    yield "BalancedSampler", partial(tc.BalancedSampler, labels), weighted
    yield "MixtureSampler", partial(tc.MixtureSampler, [n // 3, n // 2, 1], [5, 3, 1], n), weighted
    yield "PrioritizedSampler", partial(tc.PrioritizedSampler, weights), weighted
    yield (
        "PrioritizedSampler, batched",
        lambda: tc.PrioritizedSampler(weights).batched(BATCH),
        lambda: data.BatchSampler(weighted(), BATCH, False),
    )
    yield "StreamSampler", lambda: tc.StreamSampler(js.streams.Shuffled(0, n)), None
    yield "BalancedBatchSampler", partial(tc.BalancedBatchSampler, labels, 5, 3), None
    yield "BucketBatchSampler", partial(tc.BucketBatchSampler, lengths, 4093), None
    yield "SegmentSampler, 100 batches", lambda: tc.SegmentSampler(lengths, 13).batched(BATCH), None


def read(sampler):
    is_endless = isinstance(getattr(sampler, "sampler", None), tc.SegmentSampler)
    exhaust(itertools.islice(sampler, 100) if is_endless else sampler)


def samplers():
    print_heading(
        *("Sampler", "A pass, n = 11", "1e5", "1e6", "To make, 1e6"),
        *("Speed-up, 1e5", "1e6", "First pass, s"),
    )
    for sizes in zip(*map(samplers_over, (TINY, MEDIUM, LARGE)), strict=True):
        if not is_chosen(name := sizes[0][0]):
            continue
        jax.clear_caches()
        first_pass = harness.seconds(lambda make=sizes[0][1]: read(make()))
        passes = [
            medians({"pass": partial(read, make())}, [partial(read, peer())] if peer else [])
            for _, make, peer in sizes
        ]
        print_row(
            name,
            *(as_ms(times["pass"]) for times, _ in passes),
            as_ms(harness.seconds(sizes[-1][1])),
            *(as_ratio(peer, times["pass"]) for times, peer in passes[1:]),
            f"{first_pass:.1f}",
        )


if __name__ == "__main__":
    functions()
    print()
    samplers()
