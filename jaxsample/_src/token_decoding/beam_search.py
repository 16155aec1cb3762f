"""Beam search, stochastic beam search and ancestral sampling for an autoregressive model.

This module runs the user's step function in a loop. After each call, `beam_step` chooses which
sequences go on, and with which tokens. The algorithms are explained there.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.arrays import read_data, require_integer
from jaxsample._src.inputs.weights_and_logits import read_weights
from jaxsample._src.sampling.subsets import Beam, Draws, Subset
from jaxsample._src.token_decoding.beam_step import (
    Backpointers,
    BeamState,
    Method,
    advance_beams,
    backtrack,
    initial_beams,
)
from jaxsample._src.token_decoding.jit_cache import call_compiled, can_reuse_trace, with_own_jit
from jaxsample._src.types import AnyArray, ArrayInput

Step = Callable[[Any, Array, Array], tuple[Array, Any]]
"""A model's step for one sequence: `(state, previous_token, index) -> (logits, state)`."""

_PUBLIC_NAMES = {
    "stochastic": "stochastic_beam_search",
    "plain": "beam_search",
    "ancestral": "ancestral_sampling",
}


class _Carry(NamedTuple):
    """What one step hands to the next: the beams, and each beam's model state and last token."""

    beams: BeamState
    states: Any
    tokens: Array


def stochastic_beam_search(
    key: Array,
    k: int,
    step: Step | Sequence[Step],
    state: Any,
    num_steps: int,
    *,
    start_token: ArrayInput = 0,
    end_token: int | None = None,
    check: Check = True,
) -> Subset:
    """Draw k distinct sequences without replacement, at a cost of k model calls a step.

    This is the method of Kool, van Hoof and Welling (2019). If fewer than k sequences exist, the
    other slots are masked. Log-probabilities are differentiable in `state`, and in everything that
    `step` closes over.

    As under `jax.jit`, a step function is traced once, so later changes to a variable that it reads
    go unnoticed. Pass parameters that change as arguments of a `jax.tree_util.Partial`. A bound
    method, or an object that is not a pytree of arrays, is traced anew in each call, which is slow.

    Args:
        key: A PRNG key, typed or raw.
        k: How many sequences to draw.
        step: A pure function `(state, previous_token, index) -> (logits, state)` for one
            sequence. A logit of `-inf` masks a token. For vocabularies of different sizes, give
            a list with one function for each step. A prefix whose logits are all `-inf` is
            dropped.
        state: Any pytree of arrays, for one sequence.
        num_steps: The length of the sequences.
        start_token: The `previous_token` of the first step.
        end_token: A token that ends a sequence, and pads it from there on. Once every
            sequence has ended, the remaining steps are skipped. But a list of functions under `jit`
            runs every step, and a search under `vmap` may do so too.
        check: Raise on bad logits. Without it, they give tokens of `iinfo(int32).max` and NaN
            log-probabilities.

    Returns:
        A `Subset` whose `values` are `[k, num_steps]`. Its `log_probs` and `mask` are `[k]`, and
        `mask` is False for a slot that holds no sequence of its own.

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
    start_token: ArrayInput = 0,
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
    start_token: ArrayInput = 0,
    end_token: int | None = None,
    check: Check = True,
) -> Draws:
    """Draw k independent sequences. See `stochastic_beam_search` for the arguments."""
    return _search(key, k, step, state, num_steps, start_token, end_token, check, "ancestral")


def read_search_arguments(
    k: int, num_steps: int, end_token: int | None
) -> tuple[int, int, int | None]:
    """Validate the static arguments of a search, and return them in the same order."""
    end_token = None if end_token is None else read_count(end_token, "end_token")
    return read_count(k, "k", 1), read_count(num_steps, "num_steps", 1), end_token


def _read_start_token(value: ArrayInput) -> AnyArray:
    token = read_data(value, "start_token")
    require_integer(token, "start_token")
    return token.astype(np.int32)


def _search(
    key: AnyArray,
    k: int,
    step: Step | Sequence[Step],
    state: Any,
    num_steps: int,
    start_token: ArrayInput,
    end_token: int | None,
    check: Check,
    method: Method,
) -> Any:
    """Run a search, and return a `Subset`, a `Beam` or `Draws`, depending on `method`."""
    if not callable(step) and len(step) != num_steps:
        raise ValueError(f"got {len(step)} step functions for {num_steps} steps")
    k, num_steps, end_token = read_search_arguments(k, num_steps, end_token)
    arrays = key, state, _read_start_token(start_token)
    settings: tuple[Any, ...] = k, num_steps, end_token, method
    if callable(step) and can_reuse_trace(step):
        outcome = call_compiled(_search_with_one_function, step, arrays, settings)
    elif is_tracing():
        # The caller is tracing a program, so the search becomes part of that.
        steps = [step] if callable(step) else list(step)
        outcome = _search_loop(steps, *arrays, *settings, uses_scan=callable(step))
    else:
        # The whole loop would have to be compiled in every call, so only the model is compiled.
        steps = [with_own_jit(step)] * num_steps if callable(step) else [*map(with_own_jit, step)]
        outcome = _search_loop(steps, *arrays, *settings, uses_scan=False)
    return enforce(_PUBLIC_NAMES[method], outcome, check)


def _search_with_one_function(step: Step, *arguments: Any) -> tuple[Any, Report]:
    """Adapt `_search_loop` to `call_compiled`, which passes one model rather than a list."""
    return _search_loop([step], *arguments, uses_scan=True)


def _search_loop(
    steps: list[Step],
    key: AnyArray,
    state: Any,
    start_token: AnyArray,
    k: int,
    num_steps: int,
    end_token: int | None,
    method: Method,
    *,
    uses_scan: bool,
) -> tuple[Any, Report]:
    """Run every step, and return the sample with its fault report.

    With `uses_scan`, `steps` holds one function for all steps. Without it, `steps` holds a function
    for each step, and they are called in a Python loop.
    """
    key, padding = consume_key(key), Backpointers.padding(k, end_token)

    def extend(function: Step, carry: _Carry, index: Any) -> tuple[_Carry, Backpointers]:
        beams, states, tokens = carry
        logits, states = jax.vmap(function, in_axes=(0, 0, None))(states, tokens, index)
        rows = read_weights(logits=logits, keeps_tiny=True)
        beams, backpointers = advance_beams(key, index, beams, rows, end_token, method)
        if method != "ancestral":  # an independent sequence is always its own parent
            states = jax.tree.map(lambda leaf: take(leaf, backpointers.parents, 0), states)
        return _Carry(beams, states, backpointers.tokens), backpointers

    def extend_unless_finished(carry: _Carry, index: Array) -> tuple[_Carry, Backpointers]:
        if end_token is None:
            return extend(steps[0], carry, index)
        is_running = in_any_lane(~carry.beams.is_finished())
        if shard_axes := jax.sharding.get_abstract_mesh().manual_axes:
            # The model may use collectives, so all shards must take the same branch.
            is_running = lax.pmax(is_running.astype(np.int32), shard_axes) > 0
        unchanged = carry, tree_varying_like(padding, carry)
        return lax.cond(is_running, lambda: extend(steps[0], carry, index), lambda: unchanged)

    states, tokens = jax.tree.map(lambda leaf: lax.broadcast(leaf, (k,)), (state, start_token))
    carry = _Carry(initial_beams(key, k, method), states, tokens)
    if uses_scan and num_steps > 1:  # a single step needs no loop
        indices = lax.iota(np.int32, num_steps)
        carry = _match_body_types(carry, lambda start: extend(steps[0], start, indices[0])[0])
        carry, backpointers = lax.scan(extend_unless_finished, carry, indices)
    else:
        history = [padding] * num_steps
        for index, function in enumerate(steps):
            carry, history[index] = extend(function, carry, np.int32(index))
            is_finished = end_token is not None and carry.beams.is_finished()
            if not isinstance(is_finished, jax.core.Tracer) and is_finished:
                break
        backpointers = jax.tree.map(lambda *parts: jnp.stack(parts), *history)
    return backtrack(carry.beams, backpointers, method)


def _match_body_types(carry: _Carry, body: Callable[[_Carry], _Carry]) -> _Carry:
    """Give the loop's initial carry the types that `body` returns.

    A finished search passes its carry through a `cond` unchanged, and both branches must return the
    same types. So weakly typed leaves, which come from Python numbers, take the dtype that the
    model gives them. Under `shard_map`, every leaf is also made to vary over the same mesh axes as
    the body's result, which may depend on arrays that the model closes over.
    """
    has_weak_types = any(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(carry))
    if not (has_weak_types or jax.sharding.get_abstract_mesh().manual_axes):
        return carry
    after = body(carry)  # only its types are used

    def promote(leaf: Array, later: Array) -> Array:
        return leaf.astype(later.dtype) if jax.typeof(leaf).weak_type else leaf

    return tree_varying_like(jax.tree.map(promote, carry, after), after)
