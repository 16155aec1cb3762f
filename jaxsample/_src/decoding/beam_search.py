"""Distinct, best or independent sequences from an autoregressive step function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.compilation import consume_key, is_tracing
from jaxsample._src.backend.indexing import take
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.backend.vmap_rules import in_any_lane
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import Report
from jaxsample._src.decoding.beam_step import (
    Backpointers,
    Method,
    advance_beams,
    backtrack,
    initial_beams,
)
from jaxsample._src.decoding.model_cache import call_compiled, is_pure, with_own_jit
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.arrays import read_data, require_integer
from jaxsample._src.inputs.weights import read_weights
from jaxsample._src.sampling.subsets import Beam, Draws, Subset

Step = Callable[[Any, Array, Array], tuple[Array, Any]]

_NAMES = {
    "stochastic": "stochastic_beam_search",
    "plain": "beam_search",
    "ancestral": "ancestral_sampling",
}


def stochastic_beam_search(
    key: Array,
    k: int,
    step: Step | Sequence[Step],
    state: Any,
    num_steps: int,
    *,
    start_token: Any = 0,
    end_token: int | None = None,
    check: Check = True,
) -> Subset:
    """Draw k distinct sequences without replacement, for k model calls a step.

    After Kool, van Hoof and Welling (2019). If fewer than k sequences exist, the other slots are
    masked. Log-probabilities are differentiable in `state` and in all that `step` closes over.

    Args:
        key: A PRNG key, typed or raw.
        k: How many sequences to draw.
        step: A pure function `(state, previous_token, index) -> (logits, state)` for one
            sequence. A logit of `-inf` masks a token. For vocabularies of different sizes, give
            a list with one function for each step. A prefix whose logits are all `-inf` is
            dropped. As under `jax.jit`, a function is traced once, so pass parameters that
            change in a `jax.tree_util.Partial`. An object or a bound method is traced anew in
            each call.
        state: Any pytree of arrays, for one sequence.
        num_steps: The length of the sequences.
        start_token: The `previous_token` of the first step.
        end_token: A token that ends a sequence, and pads it from there on. Once every
            sequence has ended, `step` is not run again.
        check: Raise on bad logits. Without it, they give `iinfo(int32).max` and NaN.

    Returns:
        A `Subset` whose values are `[k, num_steps]`.

    Examples:
        >>> def coin(state, token, index):
        ...     return jnp.zeros(2), state
        >>> subset = js.stochastic_beam_search(jax.random.key(0), 4, coin, None, 2)
        >>> sorted(subset.values.tolist())
        [[0, 0], [0, 1], [1, 0], [1, 1]]
    """
    return _search(key, k, step, state, num_steps, start_token, end_token, check, "stochastic")


def beam_search(
    k: int,
    step: Step | Sequence[Step],
    state: Any,
    num_steps: int,
    *,
    start_token: Any = 0,
    end_token: int | None = None,
    check: Check = True,
) -> Beam:
    """Keep the k likeliest prefixes at each step. See `stochastic_beam_search` for arguments."""
    unused_key = np.zeros(2, np.uint32)
    return _search(unused_key, k, step, state, num_steps, start_token, end_token, check, "plain")


def ancestral_sampling(
    key: Array,
    k: int,
    step: Step | Sequence[Step],
    state: Any,
    num_steps: int,
    *,
    start_token: Any = 0,
    end_token: int | None = None,
    check: Check = True,
) -> Draws:
    """Draw k independent sequences. See `stochastic_beam_search` for the arguments."""
    return _search(key, k, step, state, num_steps, start_token, end_token, check, "ancestral")


def read_search(k: int, num_steps: int, end_token: int | None) -> tuple[int, int, int | None]:
    end_token = None if end_token is None else read_count(end_token, "end_token")
    return read_count(k, "k", 1), read_count(num_steps, "num_steps", 1), end_token


def _read_token(value: Any) -> Any:
    token = read_data(value, "start_token")
    require_integer(token, "start_token")
    return token.astype(np.int32)


def _search(
    key: Any,
    k: int,
    step: Any,
    state: Any,
    num_steps: int,
    start_token: Any,
    end_token: int | None,
    check: Check,
    method: Method,
) -> Any:
    if not callable(step) and len(step) != num_steps:
        raise ValueError(f"got {len(step)} step functions for {num_steps} steps")
    k, num_steps, end_token = read_search(k, num_steps, end_token)
    arrays = key, state, _read_token(start_token)
    settings: tuple[Any, ...] = k, num_steps, end_token, method
    if callable(step) and is_pure(step):
        outcome = call_compiled(_run_one_step_function, step, arrays, settings)
    elif is_tracing():
        outcome = _run([step] if callable(step) else list(step), *arrays, *settings)
    else:  # only the model compiles, and the loop is Python's
        given = [step] if callable(step) else step
        steps = list(map(with_own_jit, given)) * (num_steps // len(given))
        outcome = _run(steps, *arrays, *settings)
    return enforce(_NAMES[method], outcome, check)


def _run_one_step_function(step: Step, *arguments: Any) -> tuple[Any, Report]:
    return _run([step], *arguments)


def _run(
    steps: list[Step],
    key: Array,
    state: Any,
    start_token: Array,
    k: int,
    num_steps: int,
    end_token: int | None,
    method: Method,
) -> tuple[Any, Report]:
    """`steps` has a function for each step, or one that a compiled loop runs for all of them."""
    key, padding = consume_key(key), Backpointers.padding(k, end_token)

    def extend(function: Step, carry: Any, index: Any) -> tuple[Any, Backpointers]:
        frontier, states, tokens = carry
        logits, states = jax.vmap(function, (0, 0, None))(states, tokens, index)
        rows = read_weights(logits=logits, keeps_tiny=True)
        frontier, moves = advance_beams(key, index, frontier, rows, end_token, method)
        if method != "ancestral":
            states = jax.tree.map(lambda leaf: take(leaf, moves.parents, 0), states)
        return (frontier, states, moves.tokens), moves

    def extend_unless_finished(carry: Any, index: Array) -> tuple[Any, Backpointers]:
        if end_token is None:
            return extend(steps[0], carry, index)
        is_running = in_any_lane(~carry[0].is_finished())
        if shard_axes := jax.sharding.get_abstract_mesh().manual_axes:
            # The model may have collectives, so all shards take the same branch.
            is_running = lax.pmax(is_running.astype(np.int32), shard_axes) > 0
        idle = carry, tree_varying_like(padding, carry)
        return lax.cond(is_running, lambda: extend(steps[0], carry, index), lambda: idle)

    beams = jax.tree.map(lambda leaf: lax.broadcast(leaf, (k,)), (state, start_token))
    carry: Any = initial_beams(key, k, method), *beams
    if len(steps) < num_steps:
        indices = lax.iota(np.int32, num_steps)
        carry = _typed_as_in_the_loop(carry, lambda start: extend(steps[0], start, indices[0])[0])
        carry, moves = lax.scan(extend_unless_finished, carry, indices)
    else:
        each = [padding] * num_steps
        for index, function in enumerate(steps):
            carry, each[index] = extend(function, carry, np.int32(index))
            is_finished = end_token is not None and carry[0].is_finished()
            if not isinstance(is_finished, jax.core.Tracer) and is_finished:
                break
        moves = jax.tree.map(lambda *parts: jnp.stack(parts), *each)
    return backtrack(carry[0], moves, method)


def _typed_as_in_the_loop(carry: Any, body: Callable[[Any], Any]) -> Any:
    """A loop's start must have its body's types, as a finished search hands it on unchanged.

    Python numbers take the dtype that the model gives them, and under `shard_map` all of the start
    varies as the body does, closures included.
    """
    has_numbers = any(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(carry))
    if not (has_numbers or jax.sharding.get_abstract_mesh().manual_axes):
        return carry
    after = body(carry)  # only its types are used

    def promote(leaf: Array, later: Array) -> Array:
        return leaf.astype(later.dtype) if jax.typeof(leaf).weak_type else leaf

    return tree_varying_like(jax.tree.map(promote, carry, after), after)
