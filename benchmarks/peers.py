"""The calls that people use today. Each function sets one up, with inputs in its own types."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from benchmarks.harness import tensor

KEY = jax.random.key(0)
ALPHA = 0.6  # the exponent of priorities in `BinaryTree`


def torch_multinomial(values, count=1, replacement=True, is_log=False):
    rows = tensor(values)
    return lambda: torch.multinomial(rows.softmax(-1) if is_log else rows, count, replacement)


def torch_search(values, count=1, is_log=False):
    rows = tensor(values)

    def call():
        sums = (rows.softmax(-1) if is_log else rows).cumsum(-1)
        points = torch.rand((*rows.shape[:-1], count), device=rows.device) * sums[..., -1:]
        return torch.searchsorted(sums, points)

    return call


def torch_transition(matrix, states):
    rows, chosen = tensor(matrix), tensor(states)
    return lambda: torch.multinomial(rows[chosen], 1)


def jax_categorical(values, is_log=False):
    draw = jax.jit(lambda key, x: jax.random.categorical(key, x if is_log else jnp.log(x)))
    rows = jnp.asarray(values)
    return lambda: draw(KEY, rows)


def jax_choice(weights, count, replace=True):
    draw = jax.jit(lambda key, p: jax.random.choice(key, len(p), (count,), replace, p))
    p = jnp.asarray(weights)
    return lambda: draw(KEY, p)


def jax_chain(matrix, states, steps):
    @jax.jit
    def simulate(key, logits, states):
        def step(states, key):
            successors = jax.random.categorical(key, logits[states])
            return successors, successors

        return jax.lax.scan(step, states, jax.random.split(key, steps))[1]

    arguments = KEY, jnp.log(jnp.asarray(matrix)), jnp.asarray(states)
    return lambda: simulate(*arguments)


def jax_permutation(size):
    return lambda: jax.random.permutation(KEY, size)


def numpy_race(weights, count):
    rng, weights = np.random.default_rng(0), np.float32(weights)

    def call():
        times = rng.standard_exponential(len(weights), np.float32) / weights
        if count == len(weights):
            return np.argsort(times)
        first = np.argpartition(times, count)[:count]
        return first[np.argsort(times[first])]

    return call


def scipy_alias(weights, count, is_built):
    from scipy.stats.sampling import DiscreteAliasUrn

    rng, weights = np.random.default_rng(0), np.float64(weights)
    urn = DiscreteAliasUrn(weights, random_state=rng)
    return lambda: (urn if is_built else DiscreteAliasUrn(weights, random_state=rng)).rvs(count)


def quantecon_chain(matrix, states, steps, is_built):
    from quantecon import MarkovChain

    rng, matrix = np.random.default_rng(0), np.float64(matrix)
    matrix /= matrix.sum(1, keepdims=True)
    chain = MarkovChain(matrix)
    return lambda: (chain if is_built else MarkovChain(matrix)).simulate_indices(
        steps + 1, states, random_state=rng
    )


class BinaryTree(NamedTuple):
    """Prioritized replay as it is written by hand: binary heaps of sums and of minima."""

    sums: jax.Array
    minima: jax.Array
    max: jax.Array  # the largest priority so far

    @classmethod
    def empty(cls, size):
        return cls(jnp.zeros(2 * size), jnp.full(2 * size, jnp.inf), jnp.float32(0))

    @property
    def size(self):
        return len(self.sums) // 2

    def update(self, indices, priorities):
        def climb(_, state):
            nodes, sums, minima = state
            parents, left, right = nodes // 2, nodes & -2, nodes | 1
            sums = sums.at[parents].set(sums[left] + sums[right])
            return parents, sums, minima.at[parents].set(jnp.minimum(minima[left], minima[right]))

        nodes = indices + self.size
        start = nodes, *(heap.at[nodes].set(priorities**ALPHA) for heap in self[:2])
        _, sums, minima = lax.fori_loop(0, self.size.bit_length() - 1, climb, start)
        return BinaryTree(sums, minima, jnp.maximum(self.max, priorities.max()))

    def sample(self, key, count):
        def descend(_, state):
            nodes, points = state
            left = self.sums[2 * nodes]
            return 2 * nodes + (points >= left), points - jnp.where(points >= left, left, 0)

        start = jnp.ones(count, jnp.int32), jax.random.uniform(key, (count,)) * self.sums[1]
        return lax.fori_loop(0, self.size.bit_length() - 1, descend, start)[0] - self.size

    def importance_weights(self, indices, beta, over):
        return (self.minima[1] / self.sums[indices + self.size]) ** beta


def cpprb_replay(priorities, updates):
    from cpprb import PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(len(priorities), {"item": {}}, alpha=1)
    buffer.add(item=np.zeros(len(priorities)), priorities=priorities)

    def call():
        for values in updates:
            buffer.update_priorities(buffer.sample(len(values))["indexes"], values)

    return call


def flashbax_replay(priorities, updates):
    from flashbax.buffers import sum_tree

    @jax.jit
    def run(tree, keys, updates):
        def step(tree, inputs):
            indices = sum_tree.stratified_sample(tree, updates.shape[1], inputs[0])
            return sum_tree.set_batch_bincount(tree, indices, inputs[1]), indices

        return jax.lax.scan(step, tree, (keys, updates))

    size = len(priorities)
    tree = sum_tree.set_batch_bincount(
        sum_tree.init(size), jnp.arange(size), jnp.asarray(priorities)
    )
    arguments = tree, jax.random.split(KEY, len(updates)), jnp.asarray(updates)
    return lambda: run(*arguments)


def numpy_windows(lengths, count, window):
    def call():
        episodes = np.random.choice(len(lengths), count, p=lengths / lengths.sum())
        return episodes, np.random.randint(lengths[episodes]) - np.random.randint(
            window, size=count
        )

    return call


def storchastic_gradient(targets, k):
    import storch

    log_odds, targets = torch.zeros(len(targets), requires_grad=True), torch.tensor(targets)

    def call():
        bits = storch.method.UnorderedSetEstimator("bits", k=k)(
            torch.distributions.Bernoulli(logits=log_odds)
        )
        storch.add_cost(((bits - targets) ** 2).sum(-1), "cost")
        storch.backward()

    return call
