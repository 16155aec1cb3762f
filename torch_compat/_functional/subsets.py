"""The samplers for the estimators, on tensors. JAX draws; torch differentiates."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.utils import _pytree

import jaxsample as js
from jaxsample._interop import (
    MESSAGES,
    Backpointers,
    Fault,
    Method,
    advance_beams,
    backtrack,
    initial_beams,
    read_search,
    read_weights,
)
from torch_compat._bridge.dlpack import call_jax, draw_key
from torch_compat._functional.log_probs import as_floats, as_logits, log_shares

Step = Callable[[Any, torch.Tensor, int], tuple[torch.Tensor, Any]]
Reorder = Callable[[Any, torch.Tensor], Any]


def without_replacement(
    k: int,
    *,
    weights: Any = None,
    logits: Any = None,
    allow_short: bool = False,
    generator: torch.Generator | None = None,
) -> js.Subset:
    """As `jaxsample.without_replacement`, with torch's generator in place of a key."""

    def draw(key: Any, **rows: Any) -> js.Subset:
        return js.without_replacement(key, k, **rows, allow_short=allow_short)

    return _from_rows(draw, weights, logits, draw_key(generator))


def with_replacement(
    k: int, *, weights: Any = None, logits: Any = None, generator: torch.Generator | None = None
) -> js.Draws:
    """As `jaxsample.with_replacement`, with torch's generator in place of a key."""
    key = draw_key(generator)
    return _from_rows(lambda key, **rows: js.with_replacement(key, k, **rows), weights, logits, key)


def whole_support(*, weights: Any = None, logits: Any = None) -> js.Beam:
    """As `jaxsample.whole_support`."""
    return _from_rows(lambda _, **rows: js.whole_support(**rows), weights, logits, None)


def joint_without_replacement(
    k: int,
    *,
    logits: Any = None,
    bernoulli_logits: Any = None,
    generator: torch.Generator | None = None,
) -> js.Subset:
    """As `jaxsample.joint_without_replacement`, with torch's generator in place of a key."""

    def draw(key: Any, logits: Any, log_odds: Any) -> js.Subset:
        return js.joint_without_replacement(key, k, logits=logits, bernoulli_logits=log_odds)

    logits, log_odds = as_logits(logits), as_floats(bernoulli_logits)
    subset = call_jax(draw, draw_key(generator), logits, log_odds)
    if logits is None:
        favours_one = log_odds > 0  # the larger logit is zero, so log-odds may be infinite
        pair = torch.where(favours_one, -log_odds, 0), torch.where(favours_one, 0, log_odds)
        logits = torch.stack(pair, -1)
    return _differentiable(subset, logits.log_softmax(-1).gather(-1, subset.values.mT).sum(-2))


def stochastic_beam_search(
    k: int,
    step: Step,
    state: Any,
    num_steps: int,
    *,
    start_token: Any = 0,
    end_token: int | None = None,
    reorder: Reorder | None = None,
    generator: torch.Generator | None = None,
) -> js.Subset:
    """Draw k distinct sequences from a torch model, which is run one step at a time.

    Args:
        k: How many sequences to draw.
        step: `(state, previous_tokens, index) -> (logits, state)` for all k beams at once. The
            tokens are `[k]`, and the logits `[k, vocabulary]`, whose size may change.
        state: A pytree of tensors for one sequence, which `step` gets with a leading axis of k.
        num_steps: The length of the sequences.
        start_token: The previous token of the first step. As a tensor, it sets their device.
        end_token: A token that ends a sequence, and pads it from there on. Once every
            sequence has ended, `step` is not run again.
        reorder: `(state, parents) -> state`, for a state that is no pytree of tensors, such as a
            Transformers cache. With it, `state` is passed to the first step as it is.
        generator: The source of randomness; by default, torch's global generator.
    """
    search = k, step, state, num_steps, start_token, end_token, reorder
    return _search("stochastic", draw_key(generator), *search)


def beam_search(
    k: int,
    step: Step,
    state: Any,
    num_steps: int,
    *,
    start_token: Any = 0,
    end_token: int | None = None,
    reorder: Reorder | None = None,
) -> js.Beam:
    """Keep the k likeliest prefixes at each step. See `stochastic_beam_search` for arguments."""
    search = k, step, state, num_steps, start_token, end_token, reorder
    return _search("plain", np.zeros(2, np.uint32), *search)


def ancestral_sampling(
    k: int,
    step: Step,
    state: Any,
    num_steps: int,
    *,
    start_token: Any = 0,
    end_token: int | None = None,
    reorder: Reorder | None = None,
    generator: torch.Generator | None = None,
) -> js.Draws:
    """Draw k independent sequences. See `stochastic_beam_search` for the arguments."""
    search = k, step, state, num_steps, start_token, end_token, reorder
    return _search("ancestral", draw_key(generator), *search)


def _search(
    method: Method,
    key: Any,
    k: int,
    step: Step,
    state: Any,
    num_steps: int,
    start_token: Any,
    end_token: int | None,
    reorder: Reorder | None,
) -> Any:
    k, num_steps, end_token = read_search(k, num_steps, end_token)

    def advance(key: Any, index: int, frontier: Any, logits: Any) -> Any:
        rows = read_weights(logits=logits, keeps_tiny=True)
        frontier, moves = advance_beams(key, index, frontier, rows, end_token, method)
        if fault := Fault(int(frontier.fault)):
            raise ValueError(f"{MESSAGES[fault]} at step {index}")
        return frontier, moves

    tokens = torch.as_tensor(start_token).expand(k).clone()
    if reorder is None:
        one_beam = _pytree.tree_map_only(torch.Tensor, lambda leaf: leaf[None], state)
        state, reorder = _take_rows(one_beam, torch.zeros(k, dtype=torch.int64)), _take_rows
    frontier, history = call_jax(lambda key: initial_beams(key, k, method), key), []
    log_probs = torch.zeros(())
    for index in range(num_steps):
        logits, state = step(state, tokens, index)
        is_idle = frontier.is_idle().to(logits.device) | (logits == -torch.inf).all(-1)
        frontier, moves = call_jax(advance, key, index, frontier, logits)
        parents, tokens = moves
        logits = torch.where(is_idle[:, None], 0, as_logits(logits))
        gained = torch.where(is_idle[parents], 0, logits.log_softmax(-1)[parents, tokens])
        log_probs = gained + (log_probs[parents] if index else 0)
        history.append(moves)
        if frontier.is_finished():
            padding = Backpointers(
                torch.arange(k).to(parents), torch.full_like(tokens, end_token or 0)
            )
            history += [padding] * (num_steps - len(history))
            break
        state = reorder(state, parents)
    moves = jax.tree.map(lambda *steps: torch.stack(steps), *history)
    sample, _ = call_jax(lambda *parts: backtrack(*parts, method), frontier, moves)
    return _differentiable(sample, log_probs)


def _take_rows(state: Any, rows: torch.Tensor) -> Any:
    def take(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf[rows.to(leaf.device)]
        if leaf is None or isinstance(leaf, int | float | str):
            return leaf
        raise TypeError(f"cannot reorder a state of type {type(leaf).__name__}: pass reorder=")

    return _pytree.tree_map(take, state)


def _from_rows(draw: Callable[..., Any], weights: Any, logits: Any, key: Any) -> Any:
    weights, logits = as_floats(weights), as_logits(logits)
    sample = call_jax(lambda key, w, x: draw(key, weights=w, logits=x), key, weights, logits)
    if logits is None:
        return _differentiable(sample, log_shares(weights, lambda x: x.gather(-1, sample.values)))
    return _differentiable(sample, logits.log_softmax(-1).gather(-1, sample.values))


def _differentiable(sample: Any, log_probs: torch.Tensor) -> Any:
    return sample._replace(
        log_probs=torch.where(sample.log_probs > -torch.inf, log_probs, -torch.inf)
    )
