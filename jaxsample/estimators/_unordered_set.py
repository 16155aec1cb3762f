"""The unordered set estimator's weights, by a quadrature that takes O(k) and holds in float32.

The chance that the set is drawn first, in any order, is the integral over x of exp(L), where
u = exp(x) is the time of the first other item, and L = x - u + sum(log(1 - exp(-r * u))) with
r = p / q. L is concave, so even nodes between two points far below its mode converge quickly.
Every ratio that the estimator needs is then an average over those nodes.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.meshes import varying_like

_NODES = 64
_DROP = 15.0  # how far L has fallen at either end
_BISECTIONS = 10


def hazard(z: Array) -> Array:
    """z / (exp(z) - 1), without overflow."""
    z = z.clip(1e-20, 80)
    return z / jnp.expm1(z)


def unordered_set_terms(
    log_probs: Array, mask: Array, log_rest: Array, costs: Array
) -> tuple[Array, Array]:
    """The weights of one set, and its score coefficients with the built-in baseline."""
    # A masked slot gets a rate so high that its factor is one.
    rates = jnp.exp(jnp.where(mask, log_probs - log_rest, np.inf).clip(-40, 40))
    times, chances = _quadrature(rates)
    shares = (
        jnp.exp(log_probs)[:, None] + jnp.exp(log_rest) * hazard(rates[:, None] * times) / times
    )
    shares = jnp.where(mask[:, None], shares, 0)
    # Measured from the likeliest item's cost, so that its share cannot swamp the others.
    centred = (costs - costs[log_probs.argmax()])[:, None]
    total, total_cost = (x.sum(axis=0) for x in (shares, shares * centred))
    weighted = chances * shares
    return weighted.sum(axis=1), (weighted * (centred * total - total_cost)).sum(axis=1)


def _quadrature(rates: Array) -> tuple[Array, Array]:
    """Times u and their normalised weights, one for each node."""
    k = len(rates)
    mode = _bisect(
        lambda x: jnp.exp(x) > 1 + hazard(rates * jnp.exp(x)).sum(), 0, math.log(k + 1), rates
    )
    peak = jnp.exp(mode)

    def fall(offset: Array, rates: Array) -> Array:
        """L at the mode plus `offset`, less L at the mode. Ratios keep a long sum precise."""
        rates = rates[:, None]
        ratios = jnp.expm1(-rates * (peak * jnp.exp(offset))) / jnp.expm1(-rates * peak)
        return offset - peak * jnp.expm1(offset) + jnp.log(ratios).sum(axis=0)

    # The baseline divides by two of the factors, which lengthens the left tail.
    others = rates
    for _ in range(2):
        others = others.at[others.argmin()].set(math.exp(40))
    log_left = _bisect(
        lambda x: fall(-jnp.exp(x), others)[0] < -_DROP, math.log(1e-3), math.log(_DROP + 3), rates
    )
    right = jnp.log1p((jnp.sqrt(2 * _DROP * peak) + 0.75 * _DROP) / peak)
    offsets = jnp.linspace(-jnp.exp(log_left), right, _NODES, dtype=rates.dtype)
    return peak * jnp.exp(offsets), jax.nn.softmax(fall(offsets, rates), axis=0)


def _bisect(is_past: Callable[[Array], Array], low: float, high: float, like: Array) -> Array:
    """A point just past where `is_past` turns true."""

    def halve(point: Array, step: Array) -> tuple[Array, None]:
        return jnp.where(is_past(point - step), point - step, point), None

    steps = jnp.asarray((high - low) / 2.0 ** np.arange(1, _BISECTIONS + 1), like.dtype)
    return lax.scan(halve, varying_like(jnp.asarray(high, like.dtype), like), steps)[0]
