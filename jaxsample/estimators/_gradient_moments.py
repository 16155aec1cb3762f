"""The mean and variance of a gradient over many keys, to compare estimators."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.inputs.arguments import read_count
from jaxsample.estimators._averages import average


@exportable
class Moments(NamedTuple):
    """The mean and the unbiased sample variance of each entry of a gradient."""

    mean: Any
    variance: Any


@default_promotion()
def gradient_moments(
    key: Array,
    surrogate: Callable[[Array, Any], Array],
    params: Any,
    num_keys: int,
    *,
    batch_size: int = 256,
) -> Moments:
    """The mean and variance of the gradient of `surrogate(key, params)` over `num_keys` keys.

    Use it to compare estimators. The keys are mapped `batch_size` at a time, so that many gradients
    are in memory at once. Each call traces and compiles `surrogate` anew; to call this often, put
    it inside `jax.jit`.
    """
    count = read_count(num_keys, "num_keys", 2)
    size = min(read_count(batch_size, "batch_size", 1), count)
    gradient = jax.grad(surrogate, argnums=1)

    def add_batch(totals: Moments, seen: Array) -> tuple[Moments, None]:
        """Add the next batch of keys to the totals of the first `seen` keys."""
        numbers = seen + jnp.arange(size)
        gradients = jax.vmap(lambda n: gradient(jax.random.fold_in(key, n), params))(numbers)
        is_new = numbers < count  # the last batch may run past the end
        new = is_new.sum()
        share = new / (seen + new)
        mean = average(is_new / new, gradients)
        squares = jax.tree.map(lambda each, centre: (each - centre) ** 2, gradients, mean)
        # This is Chan's parallel update. The sum of squares grows by the batch's own, and by a term
        # for the gap between the batch's mean and the mean so far. Both are divided by the final
        # `count - 1` at once, so the total is the variance only after the last batch.
        gap = jax.tree.map(jnp.subtract, mean, totals.mean)
        within = average(is_new / (count - 1), squares)
        increments = Moments(
            jax.tree.map(lambda gap: gap * share, gap),
            jax.tree.map(lambda a, gap: a + gap**2 * (seen * share / (count - 1)), within, gap),
        )
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), totals, increments), None

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.result_type(x, np.float32)), params)
    # JAX would cache the compiled code of an eager loop for ever. Code that is compiled for a
    # local function is freed together with that function.
    accumulate = jax.jit(lambda start: lax.scan(add_batch, start, jnp.arange(0, count, size))[0])
    return accumulate(Moments(zeros, zeros))
