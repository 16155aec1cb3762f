"""One step of a search over sequences: which beams go on, and with which tokens.

Stochastic beam search is from Kool, van Hoof and Welling, "Stochastic Beams and Where to Find
Them" (2019). The model is run by the caller, so JAX and torch share this.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.gumbel_top_k import gumbel_top_k
from jaxsample._src.algorithms.tree_descent import WeightTree, build_tree
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import gather_clipped
from jaxsample._src.backend.meshes import varying_like
from jaxsample._src.backend.top_k import top_k
from jaxsample._src.backend.vmap_rules import in_any_lane
from jaxsample._src.checks.faults import (
    BAD_INDEX,
    Fault,
    FromRows,
    Report,
    fault_where,
    report_worst,
)
from jaxsample._src.numerics.double_float import DoubleFloat
from jaxsample._src.numerics.philox import Purpose, derive_seed, random_words, seed_of
from jaxsample._src.numerics.variates import standard_exponential
from jaxsample._src.numerics.weights import Weights
from jaxsample._src.sampling.subsets import (
    Beam,
    Draws,
    Subset,
    attach_log_probs,
    draw_with_log_probs,
)

Method = Literal["stochastic", "plain", "ancestral"]


# A float32 score below this has too few bits left for its noise, so a tie there may not be one.
_DEEP = -32.0


class BeamState(NamedTuple):
    log_probs: DoubleFloat  # [k], and -inf for a masked beam; the first word is differentiable
    scores: DoubleFloat  # [k], by which beams are ranked
    has_ended: Array  # [k]
    log_rest: Array
    threshold: DoubleFloat  # the best score that was pruned
    fault: Array  # the first one
    faulty_step: Array

    def is_idle(self) -> Array:
        return self.has_ended | (self.log_probs.rounded == -np.inf)

    def is_finished(self) -> Array:
        """Whether no further step can change anything."""
        return self.is_idle().all() | (self.fault != 0)


class Backpointers(NamedTuple):
    parents: Any
    tokens: Any

    @classmethod
    def padding(cls, k: int, end_token: int | None) -> "Backpointers":
        """What a step after the search has finished does."""
        return cls(lax.iota(np.int32, k), jnp.full(k, end_token or 0, np.int32))


@compiled("k", "method")
def initial_beams(key: Array, k: int, method: Method) -> BeamState:
    live = (lax.iota(np.int32, k) == 0) | (method == "ancestral")
    zeros = jnp.zeros(k, np.float32)
    # A root score of zero would give the right set, but the wrong threshold.
    high, low, _, _ = random_words(seed_of(key), Purpose.ROOT)
    scores = DoubleFloat(zeros - jnp.log(standard_exponential(high, low)), zeros).where(live)
    nothing, no_fault = jnp.float32(-np.inf), jnp.int32(0)
    log_probs = DoubleFloat(zeros, zeros).where(live)
    threshold = DoubleFloat(nothing, jnp.float32(0))
    return BeamState(log_probs, scores, jnp.zeros(k, bool), nothing, threshold, no_fault, no_fault)


@compiled("end_token", "method")
def advance_beams(
    key: Array,
    index: Array,
    frontier: BeamState,
    logits: Weights,
    end_token: int | None,
    method: Method,
) -> tuple[BeamState, Backpointers]:
    """Extend each beam by one token, given its `[k, vocabulary]` logits."""
    k = len(frontier.has_ended)
    if logits.batch_shape != (k,) or logits.size <= (end_token or 0):
        raise ValueError(
            "each beam needs a vector of logits that covers end_token, "
            f"got {logits.values.shape[1:]}"
        )
    row_max = logits.row_max()
    survives = frontier.has_ended | (row_max != -np.inf)  # a dead end is dropped
    frontier = frontier._replace(log_probs=frontier.log_probs.where(survives))
    # What the model says after the end, or about a masked beam, does not count.
    is_idle = frontier.is_idle()
    only_end = jnp.where(lax.iota(np.int32, logits.size) == (end_token or 0), 0, -np.inf)
    weights = Weights(
        jnp.where(is_idle[:, None], only_end, logits.values),
        None if logits.residual is None else jnp.where(is_idle[:, None], 0, logits.residual),
        is_log=True,
    )
    tree = build_tree(weights, jnp.where(is_idle, 0, row_max))
    step_key = jnp.stack(derive_seed(seed_of(key), Purpose.STEP, index))
    if method == "ancestral":
        draws = draw_with_log_probs(step_key, weights, tree, 1)
        moves = Backpointers(
            lax.iota(np.int32, k), jnp.minimum(draws.values[:, 0], weights.size - 1)
        )
        log_probs = frontier.log_probs.rounded + draws.log_probs[:, 0]
        frontier = frontier._replace(log_probs=frontier.log_probs._replace(rounded=log_probs))
    else:
        children = _children(step_key, frontier, weights, tree, method)
        frontier, moves = _keep_best(frontier, *children, method)
    none_left = fault_where((frontier.log_probs.rounded == -np.inf).all(), Fault.DEAD_END)
    fault, had_fault = jnp.maximum(tree.faults().max(), none_left), frontier.fault != 0
    return frontier._replace(
        has_ended=moves.tokens == (-1 if end_token is None else end_token),
        fault=jnp.where(had_fault, frontier.fault, fault),
        faulty_step=jnp.where(had_fault, frontier.faulty_step, index).astype(np.int32),
    ), moves


def _children(
    key: Array, frontier: BeamState, weights: Weights, tree: WeightTree, method: Method
) -> tuple[Beam, DoubleFloat, DoubleFloat]:
    """Each beam's best k + 1 children, with their prefixes' log-probabilities and scores.

    No other child can matter.
    """
    count = min(len(frontier.has_ended) + 1, weights.size)
    if method == "plain":
        logits = tree.weights.values - tree.row_max[:, None]
        tokens = jax.vmap(lambda row: top_k(row, count))(logits.astype(np.float32))
        mask = jnp.take_along_axis(logits, tokens, -1) > -np.inf
    else:
        tokens, *noisy = gumbel_top_k(seed_of(key), tree, count)
        mask = noisy[0] > -np.inf
    children = attach_log_probs(weights, tree, tokens, mask)
    parent, log_total = frontier.log_probs.map(lambda x: x[:, None]), jnp.log(tree.total)[:, None]
    coarse, fine = tree.weights.take(tokens).log_mass(tree.row_max[:, None])
    lost = (coarse - lax.stop_gradient(children.log_probs)) + (fine - log_total)
    log_probs = parent.plus(DoubleFloat(children.log_probs, jnp.where(mask, lost, 0)))
    if method == "plain":
        scores = lax.stop_gradient(log_probs).normalized()
    else:
        own = DoubleFloat(*noisy)
        # Shift the children's finishing times, exp(-score), so that the first has its parent's.
        lag = jnp.minimum(own.minus(own.map(lambda x: x[:, :1])), 0)
        delay = (
            lax.stop_gradient(parent).plus(own).normalized(-log_total - jnp.log(-jnp.expm1(lag)))
        )
        scores = _add_times(frontier.scores.map(lambda x: x[:, None]), delay)
    return children, log_probs, scores.where(log_probs.rounded > -np.inf)


def _add_times(first: DoubleFloat, second: DoubleFloat) -> DoubleFloat:
    """The score of the sum of two scores' times: `-logaddexp(-first, -second)`."""
    gap = first.minus(second)
    return _either(gap <= 0, first, second).normalized(-jnp.log1p(jnp.exp(-abs(gap))))


def _either(condition: Array, first: DoubleFloat, second: DoubleFloat) -> DoubleFloat:
    return DoubleFloat(*(jnp.where(condition, a, b) for a, b in zip(first, second, strict=True)))


def _reaches(scores: DoubleFloat, threshold: DoubleFloat) -> Array:
    """`scores >= threshold`, as `_best_first` ranks them."""
    wins_a_tie = (scores.rounded >= _DEEP) | (scores.remainder >= threshold.remainder)
    is_tie = scores.rounded == threshold.rounded
    return jnp.where(is_tie, wins_a_tie, scores.rounded > threshold.rounded)


def _best_first(scores: DoubleFloat, count: int) -> Array:
    """The first `count` of more than that many scores. Their second words are seldom needed."""
    best = top_k(scores.rounded, count + 1)
    top = gather_clipped(scores.rounded, best)
    is_tied = (top[1:] == top[:-1]) & (top[1:] < _DEEP) & (top[1:] > -np.inf)

    def by_both_words() -> Array:
        precisely = top_k(scores.rounded, count, scores.remainder)
        return jnp.where(is_tied.any(), precisely, best[:count])

    return lax.cond(in_any_lane(is_tied.any()), by_both_words, lambda: best[:count])


def _keep_best(
    frontier: BeamState, children: Beam, log_probs: DoubleFloat, scores: DoubleFloat, method: Method
) -> tuple[BeamState, Backpointers]:
    k, count = children.values.shape
    log_probs = log_probs.map(jnp.ravel)
    scores = scores.map(lambda x: jnp.pad(x.ravel(), (0, 2), constant_values=-np.inf))
    best = _best_first(scores, k + 1)
    scores = scores.map(lambda x: gather_clipped(x, best))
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
        log_probs=log_probs.map(lambda x: gather_clipped(x, best)).where(is_live),
        scores=scores.map(lambda x: x[:k]).where(is_live),
        log_rest=jax.nn.logsumexp(lax.stop_gradient(jnp.concatenate(pruned))),
        # A pruned prefix scores as its best completion, so none of them needs expanding.
        threshold=_either(_reaches(cut, frontier.threshold), cut, frontier.threshold),
    )
    return kept, Backpointers(
        jnp.minimum(best // count, k - 1), gather_clipped(children.values.ravel(), best)
    )


@compiled("method")
def backtrack(frontier: BeamState, moves: Backpointers, method: Method) -> tuple[Any, Report]:
    """The sample, from the last frontier and the `[steps, k]` moves that led to it."""

    def step_back(beams: Array, move: Backpointers) -> tuple[Array, Array]:
        return gather_clipped(move.parents, beams), gather_clipped(move.tokens, beams)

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
    return samples[method], report_worst(fault, preposition="at step")
