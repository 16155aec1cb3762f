"""One step of a search over sequences: which beams go on, and with which tokens.

Stochastic beam search is from Kool, van Hoof and Welling, "Stochastic Beams and Where to Find
Them" (2019). The model is run by the caller, so JAX and torch share this.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits, _race, _select, _subsets, _tree
from jaxsample._bits import Purpose
from jaxsample._faults import BAD_INDEX, Fault, FromRows, Report, flag, worst
from jaxsample._inputs import pick
from jaxsample._mesh import compiled
from jaxsample._rows import in_any_lane, varying_like
from jaxsample._subsets import Beam, Draws, Subset
from jaxsample._two_words import TwoWords
from jaxsample._weights import Weights

Method = Literal["stochastic", "plain", "ancestral"]


# A float32 score below this has too few bits left for its noise, so a tie there may not be one.
_DEEP = -32.0


class Frontier(NamedTuple):
    log_probs: TwoWords  # [k], and -inf for a masked beam; the first word is differentiable
    scores: TwoWords  # [k], by which beams are ranked
    has_ended: Array  # [k]
    log_rest: Array
    threshold: TwoWords  # the best score that was pruned
    fault: Array  # the first one
    faulty_step: Array

    def is_idle(self) -> Array:
        return self.has_ended | (self.log_probs.rounded == -np.inf)

    def is_finished(self) -> Array:
        """Whether no further step can change anything."""
        return self.is_idle().all() | (self.fault != 0)


class Moves(NamedTuple):
    parents: Any
    tokens: Any

    @classmethod
    def padding(cls, k: int, end_token: int | None) -> "Moves":
        """What a step after the search has finished does."""
        return cls(lax.iota(np.int32, k), jnp.full(k, end_token or 0, np.int32))


@compiled("k", "method")
def begin(key: Array, k: int, method: Method) -> Frontier:
    live = (lax.iota(np.int32, k) == 0) | (method == "ancestral")
    zeros = jnp.zeros(k, np.float32)
    # A root score of zero would give the right set, but the wrong threshold.
    high, low, _, _ = _bits.words(_bits.seed_of(key), Purpose.ROOT)
    scores = TwoWords(zeros - jnp.log(_bits.exponential(high, low)), zeros).where(live)
    nothing, no_fault = jnp.float32(-np.inf), jnp.int32(0)
    log_probs = TwoWords(zeros, zeros).where(live)
    threshold = TwoWords(nothing, jnp.float32(0))
    return Frontier(log_probs, scores, jnp.zeros(k, bool), nothing, threshold, no_fault, no_fault)


@compiled("end_token", "method")
def advance(
    key: Array,
    index: Array,
    frontier: Frontier,
    logits: Weights,
    end_token: int | None,
    method: Method,
) -> tuple[Frontier, Moves]:
    """Extend each beam by one token, given its `[k, vocabulary]` logits."""
    k = len(frontier.has_ended)
    if logits.batch_shape != (k,) or logits.size <= (end_token or 0):
        raise ValueError(
            "each beam needs a vector of logits that covers end_token, "
            f"got {logits.values.shape[1:]}"
        )
    peak = logits.peak()
    survives = frontier.has_ended | (peak != -np.inf)  # a dead end is dropped
    frontier = frontier._replace(log_probs=frontier.log_probs.where(survives))
    # What the model says after the end, or about a masked beam, does not count.
    is_idle = frontier.is_idle()
    only_end = jnp.where(lax.iota(np.int32, logits.size) == (end_token or 0), 0, -np.inf)
    weights = Weights(
        jnp.where(is_idle[:, None], only_end, logits.values),
        None if logits.residual is None else jnp.where(is_idle[:, None], 0, logits.residual),
        is_log=True,
    )
    tree = _tree.build(weights, jnp.where(is_idle, 0, peak))
    step_key = jnp.stack(_bits.derive(_bits.seed_of(key), Purpose.STEP, index))
    if method == "ancestral":
        draws = _subsets.independent(step_key, weights, tree, 1)
        moves = Moves(lax.iota(np.int32, k), jnp.minimum(draws.values[:, 0], weights.size - 1))
        log_probs = frontier.log_probs.rounded + draws.log_probs[:, 0]
        frontier = frontier._replace(log_probs=frontier.log_probs._replace(rounded=log_probs))
    else:
        children = _children(step_key, frontier, weights, tree, method)
        frontier, moves = _keep_best(frontier, *children, method)
    none_left = flag((frontier.log_probs.rounded == -np.inf).all(), Fault.DEAD_END)
    fault, had_fault = jnp.maximum(tree.faults().max(), none_left), frontier.fault != 0
    return frontier._replace(
        has_ended=moves.tokens == (-1 if end_token is None else end_token),
        fault=jnp.where(had_fault, frontier.fault, fault),
        faulty_step=jnp.where(had_fault, frontier.faulty_step, index).astype(np.int32),
    ), moves


def _children(
    key: Array, frontier: Frontier, weights: Weights, tree: _tree.Tree, method: Method
) -> tuple[Beam, TwoWords, TwoWords]:
    """Each beam's best k + 1 children, with their prefixes' log-probabilities and scores.

    No other child can matter.
    """
    count = min(len(frontier.has_ended) + 1, weights.size)
    if method == "plain":
        logits = tree.weights.values - tree.peak[:, None]
        tokens = jax.vmap(lambda row: _select.top_k(row, count))(logits.astype(np.float32))
        mask = jnp.take_along_axis(logits, tokens, -1) > -np.inf
    else:
        tokens, *noisy = _race.run(_bits.seed_of(key), tree, count)
        mask = noisy[0] > -np.inf
    children = _subsets.assess(weights, tree, tokens, mask)
    parent, log_total = frontier.log_probs.map(lambda x: x[:, None]), jnp.log(tree.total)[:, None]
    coarse, fine = tree.weights.take(tokens).log_mass(tree.peak[:, None])
    lost = (coarse - lax.stop_gradient(children.log_probs)) + (fine - log_total)
    log_probs = parent.plus(TwoWords(children.log_probs, jnp.where(mask, lost, 0)))
    if method == "plain":
        scores = lax.stop_gradient(log_probs).tidy()
    else:
        own = TwoWords(*noisy)
        # Shift the children's finishing times, exp(-score), so that the first has its parent's.
        lag = jnp.minimum(own.minus(own.map(lambda x: x[:, :1])), 0)
        delay = lax.stop_gradient(parent).plus(own).tidy(-log_total - jnp.log(-jnp.expm1(lag)))
        scores = _add_times(frontier.scores.map(lambda x: x[:, None]), delay)
    return children, log_probs, scores.where(log_probs.rounded > -np.inf)


def _add_times(first: TwoWords, second: TwoWords) -> TwoWords:
    """The score of the sum of two scores' times: `-logaddexp(-first, -second)`."""
    gap = first.minus(second)
    return _either(gap <= 0, first, second).tidy(-jnp.log1p(jnp.exp(-abs(gap))))


def _either(condition: Array, first: TwoWords, second: TwoWords) -> TwoWords:
    return TwoWords(*(jnp.where(condition, a, b) for a, b in zip(first, second, strict=True)))


def _reaches(scores: TwoWords, threshold: TwoWords) -> Array:
    """`scores >= threshold`, as `_best_first` ranks them."""
    wins_a_tie = (scores.rounded >= _DEEP) | (scores.remainder >= threshold.remainder)
    is_tie = scores.rounded == threshold.rounded
    return jnp.where(is_tie, wins_a_tie, scores.rounded > threshold.rounded)


def _best_first(scores: TwoWords, count: int) -> Array:
    """The first `count` of more than that many scores. Their second words are seldom needed."""
    best = _select.top_k(scores.rounded, count + 1)
    top = pick(scores.rounded, best)
    is_tied = (top[1:] == top[:-1]) & (top[1:] < _DEEP) & (top[1:] > -np.inf)

    def by_both_words() -> Array:
        precisely = _select.top_k(scores.rounded, count, scores.remainder)
        return jnp.where(is_tied.any(), precisely, best[:count])

    return lax.cond(in_any_lane(is_tied.any()), by_both_words, lambda: best[:count])


def _keep_best(
    frontier: Frontier, children: Beam, log_probs: TwoWords, scores: TwoWords, method: Method
) -> tuple[Frontier, Moves]:
    k, count = children.values.shape
    log_probs = log_probs.map(jnp.ravel)
    scores = scores.map(lambda x: jnp.pad(x.ravel(), (0, 2), constant_values=-np.inf))
    best = _best_first(scores, k + 1)
    scores = scores.map(lambda x: pick(x, best))
    is_live = scores.rounded[:k] > -np.inf
    if method == "stochastic":
        # A dead end frees a slot. Filling it from behind a pruned prefix would bias the sample.
        is_live &= _reaches(scores, frontier.threshold)[:k]
    best = jnp.where(is_live, best[:k], best[0])  # so that the model sees only possible prefixes
    pruned = (
        frontier.log_rest[None],
        frontier.log_probs.rounded + children.log_rest,
        log_probs.rounded.at[best].set(-np.inf),
    )
    cut = scores.map(lambda x: x[k])
    kept = frontier._replace(
        log_probs=log_probs.map(lambda x: pick(x, best)).where(is_live),
        scores=scores.map(lambda x: x[:k]).where(is_live),
        log_rest=jax.nn.logsumexp(lax.stop_gradient(jnp.concatenate(pruned))),
        # A pruned prefix scores as its best completion, so none of them needs expanding.
        threshold=_either(_reaches(cut, frontier.threshold), cut, frontier.threshold),
    )
    return kept, Moves(jnp.minimum(best // count, k - 1), pick(children.values.ravel(), best))


@compiled("method")
def conclude(frontier: Frontier, moves: Moves, method: Method) -> tuple[Any, Report]:
    """The sample, from the last frontier and the `[steps, k]` moves that led to it."""

    def step_back(beams: Array, move: Moves) -> tuple[Array, Array]:
        return pick(move.parents, beams), pick(move.tokens, beams)

    log_probs = frontier.log_probs.rounded
    is_live = log_probs != -np.inf
    slots = lax.iota(np.int32, len(log_probs))
    last = varying_like(jnp.where(is_live, slots, is_live.argmax().astype(np.int32)), moves)
    _, tokens = lax.scan(step_back, last, moves, reverse=True)
    # A masked beam repeats a live one. An independent draw must not, or it would count twice.
    is_spoiled = (frontier.fault != 0) | (~is_live[:, None] & (method == "ancestral"))
    values = jnp.where(is_spoiled, BAD_INDEX, tokens.T)
    has_bad_logits = (frontier.fault != 0) & (frontier.fault != Fault.DEAD_END)
    log_probs = jnp.where(has_bad_logits, np.nan, log_probs)
    beam = Beam(values, log_probs, log_probs != -np.inf, frontier.log_rest)
    samples = {
        "plain": beam,
        "stochastic": Subset(*beam, frontier.threshold.rounded),
        "ancestral": Draws(*beam[:2]),
    }
    fault = FromRows(frontier.fault, frontier.faulty_step, (len(tokens),))
    return samples[method], worst(fault, preposition="at step")
