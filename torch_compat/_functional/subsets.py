"""The functions that draw samples for `estimators`, for tensors and torch models.

JAX chooses the values. torch then computes their log-probabilities again from the caller's weights
or logits, so that autograd can differentiate them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
import torch
from jax import Array
from torch.utils import _pytree

import jaxsample as js
from jaxsample._interop import (
    MESSAGES,
    AnyArray,
    ArrayInput,
    Backpointers,
    Fault,
    Method,
    advance_beams,
    backtrack,
    initial_beams,
    read_search_arguments,
    read_weights,
)
from torch_compat._bridge.dlpack import call_jax, device_of, draw_key
from torch_compat._functional.log_probs import as_floats, as_logits, log_probs_from_weights

Step = Callable[[Any, torch.Tensor, int], tuple[torch.Tensor, Any]]
Reorder = Callable[[Any, torch.Tensor], Any]
SampleT = TypeVar("SampleT", js.Subset, js.Beam, js.Draws)


def without_replacement(
    k: int,
    *,
    weights: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    allow_short: bool = False,
    generator: torch.Generator | None = None,
) -> js.Subset:
    """As `jaxsample.without_replacement`, with torch's generator in place of a key."""

    def draw_subset(key: Array, **rows: Any) -> js.Subset:
        return js.without_replacement(key, k, **rows, allow_short=allow_short)

    key = draw_key(generator, device_of(weights, logits))
    return _sample_rows(draw_subset, weights, logits, key)


def with_replacement(
    k: int,
    *,
    weights: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    generator: torch.Generator | None = None,
) -> js.Draws:
    """As `jaxsample.with_replacement`, with torch's generator in place of a key."""
    key = draw_key(generator, device_of(weights, logits))
    return _sample_rows(
        lambda key, **rows: js.with_replacement(key, k, **rows), weights, logits, key
    )


def whole_support(
    *, weights: ArrayInput | None = None, logits: ArrayInput | None = None
) -> js.Beam:
    """As `jaxsample.whole_support`."""
    return _sample_rows(lambda _, **rows: js.whole_support(**rows), weights, logits, key=None)


def joint_without_replacement(
    k: int,
    *,
    logits: ArrayInput | None = None,
    bernoulli_logits: ArrayInput | None = None,
    generator: torch.Generator | None = None,
) -> js.Subset:
    """As `jaxsample.joint_without_replacement`, with torch's generator in place of a key."""

    def draw_subset(key: Array, logits: AnyArray | None, log_odds: AnyArray | None) -> js.Subset:
        return js.joint_without_replacement(key, k, logits=logits, bernoulli_logits=log_odds)

    logits, log_odds = as_logits(logits), as_floats(bernoulli_logits)
    key = draw_key(generator, device_of(logits, log_odds))
    subset = call_jax(draw_subset, key, logits, log_odds)
    if logits is None:
        assert log_odds is not None
        # Each log-odds becomes the logits of 0 and of 1. The larger of the two is made zero, so
        # that infinite log-odds give no NaN.
        favours_one = log_odds > 0
        pair = torch.where(favours_one, -log_odds, 0), torch.where(favours_one, 0, log_odds)
        logits = torch.stack(pair, -1)
    return _with_log_probs(subset, logits.log_softmax(-1).gather(-1, subset.values.mT).sum(-2))


def stochastic_beam_search(
    k: int,
    step: Step,
    state: Any,
    num_steps: int,
    *,
    start_token: ArrayInput = 0,
    end_token: int | None = None,
    reorder: Reorder | None = None,
    generator: torch.Generator | None = None,
) -> js.Subset:
    """Draw k distinct sequences from a torch model, which is run one step at a time.

    Args:
        k: How many sequences to draw.
        step: `(state, previous_tokens, index) -> (logits, state)` for all k beams at once. The
            tokens are `[k]`, and the logits `[k, vocabulary]`, where the vocabulary's size may
            change between steps.
        state: A pytree of tensors for one sequence, which `step` gets with a leading axis of k.
        num_steps: The length of the sequences.
        start_token: The previous token of the first step. If it is a tensor, that step's tokens
            are on its device.
        end_token: A token that ends a sequence, and pads it from there on. Once every
            sequence has ended, `step` is not run again.
        reorder: `(state, parents) -> state`, for a state that is not a pytree of tensors, such as
            a Transformers cache. With it, `state` is passed to the first step as it is.
        generator: The source of randomness; by default, torch's generator for the device of
            `start_token`, which is the CPU unless that is a tensor.
    """
    search = k, step, state, num_steps, start_token, end_token, reorder
    return _search("stochastic", draw_key(generator, device_of(start_token)), *search)


def beam_search(
    k: int,
    step: Step,
    state: Any,
    num_steps: int,
    *,
    start_token: ArrayInput = 0,
    end_token: int | None = None,
    reorder: Reorder | None = None,
) -> js.Beam:
    """Keep the k likeliest prefixes at each step. See `stochastic_beam_search` for arguments."""
    search = k, step, state, num_steps, start_token, end_token, reorder
    unused_key = np.zeros(2, np.uint32)
    return _search("plain", unused_key, *search)


def ancestral_sampling(
    k: int,
    step: Step,
    state: Any,
    num_steps: int,
    *,
    start_token: ArrayInput = 0,
    end_token: int | None = None,
    reorder: Reorder | None = None,
    generator: torch.Generator | None = None,
) -> js.Draws:
    """Draw k independent sequences. See `stochastic_beam_search` for the arguments."""
    search = k, step, state, num_steps, start_token, end_token, reorder
    return _search("ancestral", draw_key(generator, device_of(start_token)), *search)


def _search(
    method: Method,
    key: torch.Tensor | np.ndarray,
    k: int,
    step: Step,
    state: Any,
    num_steps: int,
    start_token: ArrayInput,
    end_token: int | None,
    reorder: Reorder | None,
) -> Any:
    """Run the model in torch, and choose the next beams in JAX, one token at a time.

    The result is a `Subset`, a `Beam` or `Draws`, according to `method`.
    """
    k, num_steps, end_token = read_search_arguments(k, num_steps, end_token)

    def advance(
        key: AnyArray, index: int, beams: Any, logits: AnyArray
    ) -> tuple[Any, Backpointers]:
        rows = read_weights(logits=logits, keeps_tiny=True)
        beams, backpointers = advance_beams(key, index, beams, rows, end_token, method)
        if fault := Fault(int(beams.fault)):
            raise ValueError(f"{MESSAGES[fault]} at step {index}")
        return beams, backpointers

    tokens = torch.as_tensor(start_token).expand(k).clone()
    if reorder is None:  # copy the state of one sequence to all k beams
        one_beam = _pytree.tree_map_only(torch.Tensor, lambda leaf: leaf[None], state)
        state = _take_rows(one_beam, torch.zeros(k, dtype=torch.int64))
        reorder = _take_rows
    beams = call_jax(lambda key: initial_beams(key, k, method), key)
    history = []
    log_probs = torch.zeros(())
    for index in range(num_steps):
        logits, state = step(state, tokens, index)
        # A beam is idle if it has ended, is masked, or has no possible token. Its logits are
        # ignored, and its log-probability does not change.
        is_idle = beams.is_idle().to(logits.device) | (logits == -torch.inf).all(-1)
        beams, backpointers = call_jax(advance, key, index, beams, logits)
        parents, tokens = backpointers
        logits = torch.where(is_idle[:, None], 0, as_logits(logits))
        token_log_probs = torch.where(is_idle[parents], 0, logits.log_softmax(-1)[parents, tokens])
        log_probs = token_log_probs + (log_probs[parents] if index else 0)
        history.append(backpointers)
        if beams.is_finished():
            # In each remaining step, every beam is its own parent and repeats the end token.
            padding = Backpointers(
                torch.arange(k).to(parents), torch.full_like(tokens, end_token or 0)
            )
            history += [padding] * (num_steps - len(history))
            break
        state = reorder(state, parents)
    backpointers = jax.tree.map(lambda *steps: torch.stack(steps), *history)
    sample, _ = call_jax(lambda *parts: backtrack(*parts, method), beams, backpointers)
    return _with_log_probs(sample, log_probs)


def _take_rows(state: Any, rows: torch.Tensor) -> Any:
    """Index the leading axis of each tensor in `state`. This is the default `reorder`."""

    def take(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf[rows.to(leaf.device)]
        if leaf is None or isinstance(leaf, int | float | str):
            return leaf
        raise TypeError(f"cannot reorder a state of type {type(leaf).__name__}: pass reorder=")

    return _pytree.tree_map(take, state)


def _sample_rows(
    jax_sampler: Callable[..., SampleT],
    weights: ArrayInput | None,
    logits: ArrayInput | None,
    key: torch.Tensor | None,
) -> SampleT:
    """Call `jax_sampler(key, weights=, logits=)`, and make its log-probabilities differentiable."""
    weights, logits = as_floats(weights), as_logits(logits)
    sample = call_jax(lambda key, w, x: jax_sampler(key, weights=w, logits=x), key, weights, logits)
    if logits is None:
        assert weights is not None
        return _with_log_probs(
            sample, log_probs_from_weights(weights, lambda x: x.gather(-1, sample.values))
        )
    return _with_log_probs(sample, logits.log_softmax(-1).gather(-1, sample.values))


def _with_log_probs(sample: SampleT, log_probs: torch.Tensor) -> SampleT:
    """Replace JAX's log-probabilities by torch's differentiable ones. Masked slots stay -inf."""
    return sample._replace(
        log_probs=torch.where(sample.log_probs > -torch.inf, log_probs, -torch.inf)
    )
