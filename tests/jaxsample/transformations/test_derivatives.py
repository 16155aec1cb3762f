"""Every differentiable output against a plain formula, at orders 1 to 3 and in every mode."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO

import jaxsample as js

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("quick_compiles")]
KEY = np.uint32([0, 1])
THETA = np.float32(0.25)
rng = np.random.default_rng(0)
SLOPES, OFFSETS = rng.normal(size=(2, 3, 3)).astype(np.float32)
PLACES = np.array([[0, 0], [0, 2], [0, 2], [1, 1], [1, 0], [2, 1], [2, 2], [0, 1], [1, 2]])


def logits_at(theta):
    return SLOPES * theta + OFFSETS * jnp.cos(theta)


def weights_at(theta):
    """The first is zero at THETA, which still moves its row's total."""
    return jnp.exp(logits_at(theta)).at[0, 0].set(theta - THETA)


def log_odds_at(theta):
    """The first is zero at THETA, where the two ways to write its logits meet."""
    return logits_at(theta)[0].at[0].set(theta - THETA)


def of_logits(logits, *indices):
    return logits[indices] - jnp.log(jnp.exp(logits).sum(-1))[indices[0]]


def of_weights(weights, *indices):
    return jnp.log(weights[indices] / weights.sum(-1)[indices[0]])


def rows(draw, kind):
    inputs, plain = (logits_at, of_logits) if kind == "logits" else (weights_at, of_weights)

    def case(theta):
        sample = draw(**{kind: inputs(theta)})
        return sample.log_probs, plain(inputs(theta), np.arange(3)[:, None], sample.values)

    return case


def sequences(search):
    def case(theta):
        def step(state, token, index):
            return logits_at(theta)[token] * state, state * theta

        sample = search(2, step, 1 + theta, 2, end_token=2)
        first, second = sample.values.T
        start = of_logits(logits_at(theta) * (1 + theta), 0, first)
        rest = of_logits(logits_at(theta) * (1 + theta) * theta, first, second)
        return sample.log_probs, start + jnp.where(first == 2, 0, rest)

    return case


def joint(theta):
    subset = js.joint_without_replacement(KEY, 2, logits=logits_at(theta))
    return subset.log_probs, of_logits(logits_at(theta), np.arange(3), subset.values).sum(-1)


def bernoulli(theta):
    subset = js.joint_without_replacement(KEY, 2, bernoulli_logits=log_odds_at(theta))
    signed = (2 * subset.values - 1) * log_odds_at(theta)
    return subset.log_probs, -jnp.log(1 + jnp.exp(-signed)).sum(-1)


def table(theta):
    found = js.AliasTable.build(weights=weights_at(theta)).log_prob([1, 0, 2])
    return found, of_weights(weights_at(theta), np.arange(3), np.array([1, 0, 2]))


STEPS = np.array([0, 0, 1, 2]), np.array([1, 2, 0, 2])


def chain(theta):
    dense = js.MarkovChain.from_matrix(weights_at(theta)).log_prob(*STEPS)
    from_logits = js.MarkovChain.from_logits(logits_at(theta)).log_prob(*STEPS)
    plain = of_weights(weights_at(theta), *STEPS) + of_logits(logits_at(theta), *STEPS)
    return dense + from_logits, plain


def sparse_chain(theta):
    matrix = BCOO((weights_at(theta).ravel(), PLACES), shape=(4, 4))
    found = js.MarkovChain.from_sparse(matrix, empty_rows="stay").log_prob(*STEPS)
    return found, of_weights(jnp.zeros((3, 3)).at[*PLACES.T].add(matrix.data), *STEPS)


def estimate(theta):
    """With the whole support, an estimator is the expectation."""
    logits, costs = logits_at(theta)[0], jnp.sin(logits_at(theta)[1])
    subset = js.without_replacement(KEY, 3, logits=logits)
    found = js.estimators.unordered_set(subset, costs[subset.values], baseline=2.0)
    return found, (jnp.exp(logits) * costs).sum() / jnp.exp(logits).sum()


# Each gives our values, and the same ones from a plain formula.
CASES = {
    "distinct logits": rows(functools.partial(js.without_replacement, KEY, 2), "logits"),
    "distinct weights": rows(functools.partial(js.without_replacement, KEY, 2), "weights"),
    "independent": rows(functools.partial(js.with_replacement, KEY, 2), "weights"),
    "whole support": rows(js.whole_support, "logits"),
    "stochastic beams": sequences(functools.partial(js.stochastic_beam_search, KEY)),
    "beams": sequences(js.beam_search),
    "ancestral": sequences(functools.partial(js.ancestral_sampling, KEY)),
    "joint": joint,
    "bernoulli": bernoulli,
    "table": table,
    "chain": chain,
    "sparse chain": sparse_chain,
    "estimate": estimate,
}


def in_scan(function):
    def run(theta):
        def body(carry, _):
            return carry + 0 * theta, function(carry)

        return lax.scan(body, theta, length=2)[1].mean()

    return run


CONTEXTS = {
    "alone": lambda function: function,
    "scan": in_scan,
    "scan of a constant": lambda f: lambda theta: lax.map(lambda _: f(theta), jnp.arange(2)).mean(),
    "cond": lambda f: lambda theta: lax.cond(theta > 0, f, jnp.sin, theta),
    "remat": jax.checkpoint,
}
MODES = {"F": jax.jacfwd, "R": jax.grad}


def derivatives(function, modes):
    """Orders 1 to 3, each taken in the next of `modes`."""

    def lowest(theta):
        return function(theta), ()

    def differentiate(lower, mode):
        def higher(theta):
            top, others = MODES[mode](lower, has_aux=True)(theta)
            return top, (*others, top)

        return higher

    return jax.jit(functools.reduce(differentiate, modes, lowest))(THETA)[1]


def total(name, part):
    return lambda theta: jnp.sin(CASES[name](theta)[part]).sum()


@functools.cache
def expected(name):
    return derivatives(total(name, 1), "FFF")


# Every case meets every context and every kind of mode, but in turns, as each is a compilation.
EVERY_MODE = ["RRR", "RFR", "FRF", "RRF", "FFF"]
TRIALS = [
    (name, context, EVERY_MODE[(row + column) % 5])
    for (row, name), (column, context) in itertools.product(enumerate(CASES), enumerate(CONTEXTS))
]


@pytest.mark.parametrize(("name", "context", "modes"), TRIALS)
def test_orders_1_to_3(name, context, modes):
    found = derivatives(CONTEXTS[context](total(name, 0)), modes)
    np.testing.assert_allclose(found, expected(name), rtol=2e-4, atol=2e-5)


def test_the_hessian_of_the_bernoulli_toy():
    def loss(eta):
        logits = jnp.tile(jnp.array([0, eta]), (3, 1))
        subset = js.joint_without_replacement(KEY, 8, logits=logits)
        costs = ((subset.values - np.float32([0.6, 0.51, 0.48])) ** 2).sum(-1)
        return js.estimators.unordered_set(subset, costs)

    np.testing.assert_allclose(jax.hessian(loss)(-1.0), -0.016354, rtol=1e-4)
