"""Every public function on n items, with its torch form and the calls that it replaces."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import torch
from jax.experimental.sparse import BCOO
from jax.tree_util import Partial

import jaxsample as js
import torch_compat as tc
from benchmarks import peers
from benchmarks.harness import tensor, torch_device
from benchmarks.peers import KEY
from benchmarks.rows import random_weights

BATCH = 251
WIDTH = 37  # of a row, where the n items are many rows


@dataclasses.dataclass
class Call:
    """`function(key, *arguments)`. The torch form and the peers take no arguments."""

    name: str
    function: Callable
    arguments: tuple = ()
    in_torch: Callable | None = None
    peers: tuple[Callable, ...] = ()
    has_key: bool = True


def own_draws(weights, count, replace=True):
    calls = [peers.torch_multinomial(weights, count, replace)]
    return (*calls, peers.jax_choice(weights, count, replace)) if weights.ndim == 1 else (*calls,)


def uniform(n):
    device, few, items = torch_device(), n // 97 + 1, random_weights(n, 3)
    shuffle, rows = partial(torch.randperm, n, device=device), tensor(items)
    yield Call(
        "choice, n draws",
        lambda key: js.choice(key, n, n),
        peers=(
            partial(torch.randint, n, (n,), device=device),
            partial(jax.random.randint, KEY, n, 0, n),
        ),
    )
    yield Call("choice, 1% distinct", lambda key: js.choice(key, n, few, False), peers=(shuffle,))
    yield Call("permutation", lambda key: js.permutation(key, n), peers=(shuffle,))
    yield Call(
        "permutation of rows",
        js.permutation,
        (jnp.asarray(items),),
        None,
        (lambda: rows[shuffle()],),
    )
    yield Call(
        "permuted, 1%",
        lambda key, at: js.permuted(key, n, at),
        (jnp.arange(few),),
        None,
        (shuffle,),
    )


def weighted(n):
    weights = random_weights(n)
    given, held = (jnp.asarray(weights),), tensor(weights)
    for name, count, replace in (
        ("categorical, 1 draw", 1, True),
        ("categorical, n draws", n, True),
        ("choice, 1% distinct by weight", n // 97 + 2, False),
        ("choice, all by weight", n, False),
    ):
        yield Call(
            name,
            lambda key, p, k=count, replace=replace: js.choice(key, n, k, replace, p),
            given,
            partial(tc.multinomial, held, count, replace),
            own_draws(weights, count, replace),
        )
    for scheme in "systematic", "stratified", "residual", "multinomial":
        yield Call(
            f"resample, {scheme}",
            lambda key, w, scheme=scheme: js.resample(key, n, weights=w, scheme=scheme),
            given,
            peers=own_draws(weights, n),
        )


def prepared(n):
    weights, everyone = random_weights(n), jnp.arange(n)
    given, batch = (jnp.asarray(weights),), everyone[:BATCH]
    for kind in js.AliasTable, js.SumTree:
        name, built = kind.__name__, kind.build(weights=weights)
        yield Call(f"{name}.build", lambda _, w, k=kind: k.build(weights=w), given, has_key=False)
        yield Call(
            f"{name}.sample, n",
            lambda key, x: x.sample(key, n),
            (built,),
            None,
            own_draws(weights, n),
        )
        yield Call(
            f"{name}.log_prob", lambda _, x, i: x.log_prob(i), (built, everyone), has_key=False
        )
    yield Call(
        "SumTree.sample, stratified batch",
        lambda key, tree: tree.sample(key, BATCH, stratified=True),
        (built,),
        peers=own_draws(weights, BATCH),
    )
    yield Call(
        "SumTree.update, batch",
        lambda _, tree, at, w: tree.update(at, w),
        (built, batch, given[0][:BATCH]),
        has_key=False,
    )
    yield Call(
        "SumTree.importance_weights",
        lambda _, tree, at: tree.importance_weights(at, 0.4),
        (built, batch),
        has_key=False,
    )


def markov(n):
    matrix, states = random_weights(WIDTH, WIDTH), np.arange(n) % WIDTH
    chain, rows, chosen = js.MarkovChain.from_matrix(matrix), tensor(matrix), tensor(states)
    by_rows = (lambda: torch.multinomial(rows[chosen], 1),)
    in_torch, starts = tc.MarkovChain.from_matrix(rows), jnp.asarray(states)
    directly = partial(tc.transition, rows, chosen)
    yield Call("transition", js.transition, (jnp.asarray(matrix), starts), directly, by_rows)
    yield Call(
        "MarkovChain.from_matrix",
        lambda _, matrix: js.MarkovChain.from_matrix(matrix),
        (jnp.asarray(random_weights(n // WIDTH + 1, WIDTH)),),
        has_key=False,
    )
    yield Call(
        "MarkovChain.step",
        lambda key, c, x: c.step(key, x),
        (chain, starts),
        partial(in_torch.step, chosen),
        by_rows,
    )
    yield Call(
        "MarkovChain.log_prob",
        lambda _, c, x: c.log_prob(x, x[::-1]),
        (chain, starts),
        partial(in_torch.log_prob, chosen, chosen.flip(0)),
        has_key=False,
    )
    yield Call(
        "hitting_times, 1% chains",
        lambda key, c, x: c.hitting_times(key, x, 0, 10_000),
        (chain, starts[: n // 97 + 1]),
        partial(in_torch.hitting_times, chosen[: n // 97 + 1], 0, 10_000),
    )
    ring = scipy.sparse.diags_array([1.0, 2.0, 1.0], offsets=[-1, 0, 1], shape=(n // 3 + 2,) * 2)
    yield Call(
        "MarkovChain.from_sparse",
        lambda _, *entries: js.MarkovChain.from_sparse(BCOO(entries, shape=ring.shape)),
        tuple(jax.tree.leaves(BCOO.from_scipy_sparse(ring.astype(np.float32)))),
        has_key=False,
    )
    for name, walked in ("dense", chain), ("sparse walk", js.MarkovChain.from_sparse(ring)):
        yield Call(f"simulate, n steps, {name}", lambda key, c: c.simulate(key, 0, n), (walked,))


def subsets(n):
    weights = random_weights(n // WIDTH + 1, WIDTH)
    given, held = (jnp.asarray(weights),), tensor(weights)
    for name, replace in ("without_replacement", False), ("with_replacement", True):
        yield Call(
            f"{name}, 5 a row",
            lambda key, w, name=name: getattr(js, name)(key, 5, weights=w),
            given,
            partial(getattr(tc, name), 5, weights=held),
            own_draws(weights, 5, replace),
        )
    yield Call(
        "whole_support",
        lambda _, w: js.whole_support(weights=w),
        given,
        partial(tc.whole_support, weights=held),
        has_key=False,
    )
    bits = random_weights(n // WIDTH + 1, 7)
    yield Call(
        "joint_without_replacement, 5 of 7 bits",
        lambda key, x: js.joint_without_replacement(key, 5, bernoulli_logits=x),
        (jnp.asarray(bits),),
        partial(tc.joint_without_replacement, 5, bernoulli_logits=tensor(bits)),
    )


def bigram(logits, state, token, index):
    return logits[token % len(logits)], state


def sequences(n):
    logits = 5 * random_weights(5, n // 35 + 5)
    for name in "stochastic_beam_search", "ancestral_sampling", "beam_search":

        def search(key, logits, name=name):
            keys = [] if name == "beam_search" else [key]
            return getattr(js, name)(*keys, 5, Partial(bigram, logits), None, 7)

        in_torch = partial(getattr(tc, name), 5, partial(bigram, tensor(logits)), None, 7)
        yield Call(f"{name}, 5 x 7 steps", search, (jnp.asarray(logits),), in_torch)


def estimators(n):
    weights = random_weights(n // WIDTH + 1, WIDTH)
    subset = js.without_replacement(KEY, 5, weights=weights)
    for name, sample in {
        "unordered_set": subset,
        "priority": subset,
        "sum_and_sample": subset,
        "leave_one_out": js.with_replacement(KEY, 5, weights=weights),
        "exact": js.whole_support(weights=weights),
    }.items():
        costs = random_weights(*sample.log_probs.shape)
        yield Call(
            f"estimators.{name}",
            lambda _, sample, costs, name=name: getattr(js.estimators, name)(sample, costs),
            (sample, jnp.asarray(costs)),
            partial(getattr(tc.estimators, name), jax.tree.map(tensor, sample), tensor(costs)),
            has_key=False,
        )
    yield Call(
        "estimators.weights and average",
        lambda _, s: js.estimators.average(js.estimators.weights(s, "priority"), s.log_probs),
        (subset,),
        has_key=False,
    )
    values = np.random.default_rng(0).integers(n // 3, size=n)
    yield Call(
        "estimators.merge",
        lambda _, values: js.estimators.merge(values),
        (jnp.asarray(values),),
        has_key=False,
    )

    def surrogate(key, logits):
        return js.estimators.leave_one_out(js.with_replacement(key, 5, logits=logits), logits[:5])

    yield Call(
        "estimators.gradient_moments",
        lambda key, x: js.estimators.gradient_moments(key, surrogate, x, n // WIDTH + 2),
        (jnp.asarray(weights[0]),),
    )


def streams(n):
    weights, labels = random_weights(n), np.arange(n) % 7
    lengths = (300 * weights).astype(np.int32) + 1
    for name, stream in {
        "Sequential": js.streams.Sequential(n),
        "Shuffled": js.streams.Shuffled(0, n),
        "Uniform": js.streams.Uniform(0, n),
        "Weighted": js.streams.Weighted(0, weights=weights),
        "Weighted, distinct": js.streams.Weighted(0, weights=weights, replace=False).epoch(0),
        "Balanced": js.streams.Balanced(0, labels),
        "Mixture": js.streams.Mixture(0, [n // 3, n // 2, 1], [5, 3, 1]),
    }.items():
        step = jax.device_put((stream, 3))
        yield Call(f"{name}: a batch", lambda _, s, at: s.batch(at, BATCH), step, has_key=False)
    step = jax.device_put((js.streams.BalancedBatches(0, labels, 5, 3), 3))
    yield Call("BalancedBatches: a batch", lambda _, s, at: s.batch(at, 1), step, has_key=False)
    step = jax.device_put((js.streams.Bucketed(0, lengths, 4093), 3))
    yield Call("Bucketed: a batch", lambda _, s, at: s.take(at), step, has_key=False)

    lengths = jnp.asarray(lengths % 7 + 1)
    yield Call("sample_segments", lambda key, x: js.sample_segments(key, x, BATCH, 13), (lengths,))
    segments = js.sample_segments(KEY, lengths, BATCH, 13)
    yield Call(
        "gather_segments",
        lambda _, *arguments: js.gather_segments(*arguments),
        (jnp.zeros((int(lengths.sum()), 3)), lengths, segments),
        has_key=False,
    )


def calls(n):
    for group in uniform, weighted, prepared, markov, subsets, sequences, estimators, streams:
        yield from group(n)
