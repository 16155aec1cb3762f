"""The calls that people use today. Each function sets one up, with inputs in its own types."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.harness import tensor

KEY = jax.random.key(0)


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


def jax_categorical(values, is_log=False):
    draw = jax.jit(lambda key, x: jax.random.categorical(key, x if is_log else jnp.log(x)))
    rows = jnp.asarray(values)
    return lambda: draw(KEY, rows)


def jax_choice(weights, count, replace=True):
    draw = jax.jit(lambda key, p: jax.random.choice(key, len(p), (count,), replace, p))
    p = jnp.asarray(weights)
    return lambda: draw(KEY, p)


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
