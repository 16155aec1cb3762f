"""The terms of the unordered set estimator (Kool et al., 2020), by numerical integration.

Give each item an exponential arrival time, so that the first k to arrive are a sample without
replacement. Let p be the probabilities of the sampled items, and q that of all the others together.
Measure time so that the first of the others arrives at rate 1, and call its arrival time u. A
sampled item then has the rate r = p / q. The probability of drawing the set, in any order, is the
integral of exp(L) over x = log(u), where L = x - u + sum(log(1 - exp(-r * u))). The estimator needs
ratios of such integrals, and each is an average over u under the density proportional to exp(L).

L is concave, so evenly spaced nodes between two points far below its maximum converge quickly. L is
computed relative to its maximum, which keeps it precise in float32. The tests compare the weights
with exact values, to a relative error of 1e-5.

A set of k items costs O(k * _NODES) in time and memory. No k x k array is formed.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.meshes import varying_like

_NODES = 64
_TAIL_DROP = 15.0  # the nodes end where L is about this far below its maximum, or further
_BISECTIONS = 10


def z_over_expm1(z: Array) -> Array:
    """`z / (exp(z) - 1)` for z >= 0. Clipping z avoids both 0 / 0 and overflow."""
    z = z.clip(1e-20, 80)
    return z / jnp.expm1(z)


def unordered_set_terms(
    log_probs: Array, mask: Array, log_rest: Array, costs: Array
) -> tuple[Array, Array]:
    """The weights of one set, and its score coefficients with the estimator's own baseline.

    `log_probs`, `mask` and `costs` have the shape `[k]`, and `log_rest` is log(q).
    """
    # A masked slot gets a rate so high that its factor 1 - exp(-r * u) in the integrand is 1.
    rates = jnp.exp(jnp.where(mask, log_probs - log_rest, np.inf).clip(-40, 40))
    times, node_weights = _quadrature(rates)
    # `[k, nodes]`: p / (1 - exp(-r * u)), which is an item's probability divided by its chance of
    # arriving before u. Its average over the nodes is the item's weight.
    item_weights = (
        jnp.exp(log_probs)[:, None]
        + jnp.exp(log_rest) * z_over_expm1(rates[:, None] * times) / times
    )
    item_weights = jnp.where(mask[:, None], item_weights, 0)
    # With a for `item_weights`, the coefficient of item s is the average over the nodes of
    # a[s] * sum(a * (costs[s] - costs)). That depends only on differences of costs. They are taken
    # from the likeliest item's cost, so that its large term is zero and cannot swamp the others.
    centred = (costs - costs[log_probs.argmax()])[:, None]
    total, total_cost = (x.sum(axis=0) for x in (item_weights, item_weights * centred))
    weighted = node_weights * item_weights
    return weighted.sum(axis=1), (weighted * (centred * total - total_cost)).sum(axis=1)


def _quadrature(rates: Array) -> tuple[Array, Array]:
    """The time u at each node, and the weights of the nodes: exp(L), normalised to sum to 1."""
    k = len(rates)
    # The slope of L is 1 - u + sum(z_over_expm1(r * u)), which is zero at some u from 1 to k + 1.
    mode = _bisect(
        lambda x: jnp.exp(x) > 1 + z_over_expm1(rates * jnp.exp(x)).sum(), 0, math.log(k + 1), rates
    )
    mode_time = jnp.exp(mode)

    def change_from_mode(offset: Array, rates: Array) -> Array:
        """`L(mode + offset) - L(mode)`, for the given rates.

        Each factor is divided by its value at the mode before the log, to keep a long sum precise.
        """
        rates = rates[:, None]
        ratios = jnp.expm1(-rates * (mode_time * jnp.exp(offset))) / jnp.expm1(-rates * mode_time)
        return offset - mode_time * jnp.expm1(offset) + jnp.log(ratios).sum(axis=0)

    # The coefficients divide the integrand by two of its factors, which lengthens its left tail.
    # So the left end is found without the two factors of lowest rate, which a huge rate makes 1.
    rates_without_two = rates
    for _ in range(2):
        rates_without_two = rates_without_two.at[rates_without_two.argmin()].set(math.exp(40))
    log_left_distance = _bisect(
        lambda x: change_from_mode(-jnp.exp(x), rates_without_two)[0] < -_TAIL_DROP,
        math.log(1e-3),
        math.log(_TAIL_DROP + 3),
        rates,
    )
    # To the right, the term -u makes L fall quickly, so a formula for the end is good enough.
    right = jnp.log1p((jnp.sqrt(2 * _TAIL_DROP * mode_time) + 0.75 * _TAIL_DROP) / mode_time)
    offsets = jnp.linspace(-jnp.exp(log_left_distance), right, _NODES, dtype=rates.dtype)
    return mode_time * jnp.exp(offsets), jax.nn.softmax(change_from_mode(offsets, rates), axis=0)


def _bisect(is_past: Callable[[Array], Array], low: float, high: float, like: Array) -> Array:
    """A point in `[low, high]` just above where `is_past` turns from false to true.

    The result has the dtype of `like`, and varies over the same mesh axes.
    """

    def halve(point: Array, step: Array) -> tuple[Array, None]:
        return jnp.where(is_past(point - step), point - step, point), None

    steps = jnp.asarray((high - low) / 2.0 ** np.arange(1, _BISECTIONS + 1), like.dtype)
    return lax.scan(halve, varying_like(jnp.asarray(high, like.dtype), like), steps)[0]
