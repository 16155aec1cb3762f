"""Totals that include compiling: first calls, and shapes that keep changing.

Each side of each case runs in a new process. Imports and making the input are not timed.
"""

import dataclasses
import resource
import sys
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import data

import jaxsample as js
import torch_compat as tc
from benchmarks.harness import Call, Result, seconds
from benchmarks.runs import in_new_process, is_chosen, label
from benchmarks.sizes import Sizes


@dataclasses.dataclass
class ColdCase:
    """`set_up(sizes, is_ours)` makes the input, and returns the work to time."""

    row: int
    name: str
    set_up: Callable[[Sizes, bool], Call]
    peer: str
    floor: float | None


def draw_from_each(calls, is_ours):
    def work():
        for arguments in calls:
            (tc if is_ours else torch).multinomial(*arguments)

    return work


def shrinking_batch(sizes, is_ours):
    weights = torch.randn(sizes.shape(40, 32_000)).mul(3).softmax(-1)
    return draw_from_each([(weights[:rows], 1) for rows in range(len(weights), 0, -1)], is_ours)


def pools_of_many_lengths(sizes, is_ours):
    lengths = np.linspace(sizes.near(1000), sizes.near(20_000), 20).astype(int)
    return draw_from_each([(torch.rand(length), 64) for length in lengths], is_ours)


def many_shapes(sizes, is_ours):
    rng = np.random.default_rng(sizes.near(10**6))
    weights, calls = torch.rand(64 * 50_000), []
    for rows, length, count in (
        np.exp(rng.uniform(np.log([1, 64, 1]), np.log([64, 50_000, 64]), (2000, 3)))
        .astype(int)
        .tolist()
    ):
        calls.append((weights[: rows * length].view(rows, length), count, bool(rng.integers(2))))
    return draw_from_each(calls, is_ours)


def samplers_of_new_sizes(sizes, is_ours):
    def first_index(weights):
        return next(iter((tc if is_ours else data).WeightedRandomSampler(weights, len(weights))))

    earlier = sizes.near(10_000)
    first_index(torch.rand(earlier))
    pools = [torch.rand(int(size)) for size in np.geomspace(earlier / 2, earlier * 2, 20)]
    return lambda: list(map(first_index, pools))


def on_device(*shape):
    """A key and weights. Making them starts JAX's compiler, so neither side is timed for that."""
    return jax.block_until_ready((jax.random.key(0), jax.random.uniform(jax.random.key(1), shape)))


def first_token(sizes, is_ours):
    key, logits = on_device(*sizes.shape(64, 50_257))
    return partial((js if is_ours else jax.random).categorical, key, logits=logits)


def first_choice(count, replace, sizes, is_ours):
    (key, weights), count = on_device(sizes.near(10**6)), sizes.near(count)
    if is_ours:
        return partial(js.choice, key, len(weights), count, replace, weights)
    # Called eagerly, this would compile each of its steps on its own.
    choice = jax.jit(lambda key, p: jax.random.choice(key, len(p), (count,), replace, p))
    return partial(choice, key, weights)


def compile_replay(sizes, is_ours):
    from benchmarks.peers import ALPHA, BinaryTree
    from examples import prioritized_replay

    capacity = 2 ** round(np.log2(sizes.near(2**16)))  # the hand-written tree needs a power of two
    tree = js.SumTree.empty(capacity, alpha=ALPHA) if is_ours else BinaryTree.empty(capacity)
    learner = jax.tree.map(jnp.asarray, prioritized_replay.new_learner(tree))
    return partial(prioritized_replay.train, on_device(1)[0], learner, 2)


_TORCH, _JAX = "torch.multinomial", "jax.random"
CASES = [
    ColdCase(30, "`tc.multinomial` on 40, 39, ... 1 rows of 32,000", shrinking_batch, _TORCH, 0.3),
    ColdCase(
        31,
        "`tc.multinomial`, 64 of n, for 20 values of n from 1,000 to 20,000",
        pools_of_many_lengths,
        _TORCH,
        0.3,
    ),
    ColdCase(36, "`tc.multinomial` on 2,000 different shapes", many_shapes, _TORCH, 0.3),
    ColdCase(
        33,
        "The first index of 20 weighted samplers, within 2x of an earlier size of 10,000",
        samplers_of_new_sizes,
        "torch's sampler",
        None,
    ),
    ColdCase(34, "First `categorical` on 64 rows of 50,257 logits", first_token, _JAX, 0.5),
    ColdCase(
        34,
        "First `choice` of 256 from a million weights",
        partial(first_choice, 256, True),
        _JAX,
        0.5,
    ),
    ColdCase(
        34,
        "First `choice` of 10,000 distinct from a million weights",
        partial(first_choice, 10**4, False),
        _JAX,
        0.5,
    ),
    ColdCase(
        35, "Compiling a replay loop on 65,536 slots", compile_replay, "a hand-written tree", 0.5
    ),
]


def time_one_side(case: ColdCase, seed: int, is_ours: bool) -> tuple[float, int]:
    """The seconds that the work takes, and the bytes that it adds to the process's peak."""

    def peak_bytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KB

    torch.manual_seed(seed)
    work = case.set_up(Sizes(seed), is_ours)
    before = peak_bytes()
    return seconds(work), peak_bytes() - before


def cold_run(seed: int, wanted: list[str]) -> list[Result]:
    results = []
    for case in filter(partial(is_chosen, wanted=wanted), CASES):
        ours, added = in_new_process(time_one_side, case, seed, True)
        theirs, _ = in_new_process(time_one_side, case, seed, False)
        print(f"seed {seed}: {label(case)}: {ours:.3f} s, against {theirs:.3f} s", file=sys.stderr)
        peers, floors = {case.peer: theirs}, (None, case.floor)
        results.append(Result(case.name, ours, ours, added, peers, {}, floors, case.peer, case.row))
    return results
