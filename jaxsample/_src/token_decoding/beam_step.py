"""One step of a search over sequences: which beams go on, and with which tokens.

Plain beam search keeps the k prefixes with the highest log-probabilities. Stochastic beam search
(Kool, van Hoof and Welling, "Stochastic Beams and Where to Find Them", 2019) ranks them by a Gumbel
score instead, which is the log-probability plus Gumbel noise. Ancestral sampling draws one token
for each of k independent sequences. The caller runs the model, so JAX and torch share this code.

By the Gumbel top-k trick, the k whole sequences with the highest scores are a sample without
replacement. A prefix is scored as the best of its completions, so those k sequences always descend
from the k best prefixes, and pruning the others is exact. It helps to read `exp(-score)` as an
exponential arrival time: a prefix arrives when its first child does. Scores and log-probabilities
are double-floats, so the noise survives even beside a very negative sum.

With a vocabulary of V tokens, a step reads k * V logits. A beam search then finds each beam's best
k + 1 children, and ranks those k * (k + 1) candidates.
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
    Report,
    RowFaults,
    fault_where,
    report_worst,
)
from jaxsample._src.numerics.double_float import DoubleFloat
from jaxsample._src.numerics.philox import Purpose, derive_seed, random_words, seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.numerics.variates import standard_exponential
from jaxsample._src.sampling.subsets import (
    Beam,
    Draws,
    Subset,
    attach_log_probs,
    draw_with_log_probs,
)

Method = Literal["stochastic", "plain", "ancestral"]


# Below this, a float32 score has too few bits left for its noise. Scores that differ may then round
# to the same value, so their remainders must break the tie.
_MIN_PRECISE_SCORE = -32.0


class BeamState(NamedTuple):
    """The state of a search between steps. A slot that holds no prefix is called masked.

    Attributes:
        log_probs: `[k]`, each prefix's log-probability, or -inf if it is masked. Only the
            `rounded` part is differentiable.
        scores: `[k]`, the values by which the beams are ranked.
        has_ended: `[k]`, whether each beam has produced the end token.
        log_rest: The log of the total probability of the prefixes that were pruned.
        threshold: The highest score that was pruned.
        fault: The fault code of the first step that had one, or zero.
        faulty_step: The index of that step.
    """

    log_probs: DoubleFloat
    scores: DoubleFloat
    has_ended: Array
    log_rest: Array
    threshold: DoubleFloat
    fault: Array
    faulty_step: Array

    def is_idle(self) -> Array:
        """Return which beams ignore the model's logits, because they have ended or are masked."""
        return self.has_ended | (self.log_probs.rounded == -np.inf)

    def is_finished(self) -> Array:
        """Return whether no further step can change the result."""
        return self.is_idle().all() | (self.fault != 0)


class Backpointers(NamedTuple):
    """For each of the k beams after a step, the beam that it extends and the token that it adds.

    The fields are JAX arrays, or tensors in `torch_compat`.
    """

    parents: Any
    tokens: Any

    @classmethod
    def padding(cls, k: int, end_token: int | None) -> "Backpointers":
        """Return a step for a finished search: each beam stays put, and adds the end token."""
        return cls(lax.iota(np.int32, k), jnp.full(k, end_token or 0, np.int32))


@compiled("k", "method")
def initial_beams(key: Array, k: int, method: Method) -> BeamState:
    """Return the state before the first step.

    A beam search has the empty prefix in slot 0, and its other slots are masked. Ancestral sampling
    has the empty prefix in every slot.
    """
    is_live = (lax.iota(np.int32, k) == 0) | (method == "ancestral")
    zeros = jnp.zeros(k, np.float32)
    # The empty prefix gets a Gumbel score too. A fixed score of zero would give the right sample,
    # but the wrong distribution for the threshold, which estimators use.
    high, low, _, _ = random_words(seed_of(key), Purpose.ROOT)
    scores = DoubleFloat(zeros - jnp.log(standard_exponential(high, low)), zeros).where(is_live)
    minus_infinity, zero = jnp.float32(-np.inf), jnp.int32(0)
    log_probs = DoubleFloat(zeros, zeros).where(is_live)
    threshold = DoubleFloat(minus_infinity, jnp.float32(0))
    return BeamState(
        log_probs,
        scores,
        has_ended=jnp.zeros(k, bool),
        log_rest=minus_infinity,
        threshold=threshold,
        fault=zero,
        faulty_step=zero,
    )


@compiled("end_token", "method")
def advance_beams(
    key: Array,
    index: Array,
    beams: BeamState,
    logits: Weights,
    end_token: int | None,
    method: Method,
) -> tuple[BeamState, Backpointers]:
    """Extend the beams by one token, given their `[k, vocabulary]` logits.

    `key` is the same for the whole search, and `index` is the number of this step. A fault is
    recorded in the returned state, and is not raised.
    """
    k = len(beams.has_ended)
    if logits.batch_shape != (k,) or logits.size <= (end_token or 0):
        raise ValueError(
            "each beam needs a vector of logits that covers end_token, "
            f"got {logits.values.shape[1:]}"
        )
    row_max = logits.row_max()
    # A beam whose logits are all -inf has reached a dead end, and is masked.
    survives = beams.has_ended | (row_max != -np.inf)
    beams = beams._replace(log_probs=beams.log_probs.where(survives))
    # An idle beam's logits are replaced by ones that allow only the end token, or token 0 if there
    # is none. That keeps its log-probability and score, whatever the model returned.
    is_idle = beams.is_idle()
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
        # A row of bad logits draws `BAD_INDEX`, which is clipped to a token the model can take.
        backpointers = Backpointers(
            lax.iota(np.int32, k), jnp.minimum(draws.values[:, 0], weights.size - 1)
        )
        log_probs = beams.log_probs.rounded + draws.log_probs[:, 0]
        beams = beams._replace(log_probs=beams.log_probs._replace(rounded=log_probs))
    else:
        children = _best_children(step_key, beams, weights, tree, method)
        beams, backpointers = _keep_best(beams, *children, method)
    none_left = fault_where((beams.log_probs.rounded == -np.inf).all(), Fault.DEAD_END)
    fault, had_fault = jnp.maximum(tree.faults().max(), none_left), beams.fault != 0
    return beams._replace(
        has_ended=backpointers.tokens == (-1 if end_token is None else end_token),
        fault=jnp.where(had_fault, beams.fault, fault),
        faulty_step=jnp.where(had_fault, beams.faulty_step, index).astype(np.int32),
    ), backpointers


def _best_children(
    key: Array, beams: BeamState, weights: Weights, tree: WeightTree, method: Method
) -> tuple[Beam, DoubleFloat, DoubleFloat]:
    """Return each beam's best k + 1 children, or all of them if the vocabulary is smaller.

    No other child can matter, since a step keeps k prefixes and needs one more for the threshold.
    The results have a row for each beam. They are the tokens with their log-probabilities given the
    beam, the log-probabilities of the extended prefixes, and the scores of those prefixes.
    """
    count = min(len(beams.has_ended) + 1, weights.size)
    if method == "plain":
        logits = tree.weights.values - tree.row_max[:, None]
        tokens = jax.vmap(lambda row: top_k(row, count))(logits.astype(np.float32))
        mask = jnp.take_along_axis(logits, tokens, -1) > -np.inf
    else:
        tokens, *score_parts = gumbel_top_k(seed_of(key), tree, count)
        mask = score_parts[0] > -np.inf
    children = attach_log_probs(weights, tree, tokens, mask)
    parent, log_total = beams.log_probs.map(lambda x: x[:, None]), jnp.log(tree.total)[:, None]
    # `children.log_probs` is a single float32. Recover its rounding error for the remainder.
    coarse, fine = tree.weights.take(tokens).log_mass(tree.row_max[:, None])
    rounding_error = (coarse - lax.stop_gradient(children.log_probs)) + (fine - log_total)
    log_probs = parent.plus(DoubleFloat(children.log_probs, jnp.where(mask, rounding_error, 0)))
    if method == "plain":
        scores = lax.stop_gradient(log_probs).normalized()
    else:
        gumbel_scores = DoubleFloat(*score_parts)
        # The first child must arrive exactly when its parent does. Exponential times are
        # memoryless, so each other child keeps its delay after the first. Let G be the
        # log-probability of a child's whole prefix plus fresh Gumbel noise, and Z the largest G
        # under that parent. The delay is then exp(-G) - exp(-Z). `delay` holds that time as a
        # score, G - log(1 - exp(G - Z)), and `below_best` is G - Z.
        below_best = jnp.minimum(gumbel_scores.minus(gumbel_scores.map(lambda x: x[:, :1])), 0)
        delay = (
            lax.stop_gradient(parent)
            .plus(gumbel_scores)
            .normalized(-log_total - jnp.log(-jnp.expm1(below_best)))
        )
        scores = _add_arrival_times(beams.scores.map(lambda x: x[:, None]), delay)
    return children, log_probs, scores.where(log_probs.rounded > -np.inf)


def _add_arrival_times(first: DoubleFloat, second: DoubleFloat) -> DoubleFloat:
    """Add two arrival times that are given as scores, which is `-logaddexp(-first, -second)`."""
    gap = first.minus(second)
    return _select(gap <= 0, first, second).normalized(-jnp.log1p(jnp.exp(-abs(gap))))


def _select(condition: Array, first: DoubleFloat, second: DoubleFloat) -> DoubleFloat:
    return DoubleFloat(*(jnp.where(condition, a, b) for a, b in zip(first, second, strict=True)))


def _is_at_least(scores: DoubleFloat, threshold: DoubleFloat) -> Array:
    """Return `scores >= threshold`, comparing remainders only where a float32 is too coarse."""
    wins_a_tie = (scores.rounded >= _MIN_PRECISE_SCORE) | (scores.remainder >= threshold.remainder)
    is_tie = scores.rounded == threshold.rounded
    return jnp.where(is_tie, wins_a_tie, scores.rounded > threshold.rounded)


def _top_k_of_scores(scores: DoubleFloat, count: int) -> Array:
    """Return the indices of the best `count` scores, in order. There must be more than `count`.

    Ranking by the remainders too is slower, so it is done only if two of the best scores tie below
    `_MIN_PRECISE_SCORE`. One extra score is fetched, to detect a tie for the last place.
    """
    best = top_k(scores.rounded, count + 1)
    top = gather_clipped(scores.rounded, best)
    is_tied = (top[1:] == top[:-1]) & (top[1:] < _MIN_PRECISE_SCORE) & (top[1:] > -np.inf)

    def rank_with_remainders() -> Array:
        precise_order = top_k(scores.rounded, count, scores.remainder)
        return jnp.where(is_tied.any(), precise_order, best[:count])

    return lax.cond(in_any_lane(is_tied.any()), rank_with_remainders, lambda: best[:count])


def _keep_best(
    beams: BeamState, children: Beam, log_probs: DoubleFloat, scores: DoubleFloat, method: Method
) -> tuple[BeamState, Backpointers]:
    """Keep the best k candidates from `_best_children`, and account for those that are pruned."""
    k, count = children.values.shape
    log_probs = log_probs.map(jnp.ravel)
    # There may be only k candidates, and ranking the best k + 1 reads one more still.
    scores = scores.map(lambda x: jnp.pad(x.ravel(), (0, 2), constant_values=-np.inf))
    best = _top_k_of_scores(scores, k + 1)
    scores = scores.map(lambda x: gather_clipped(x, best))
    is_live = scores.rounded[:k] > -np.inf
    if method == "stochastic":
        # A dead end frees a slot. Giving it to a candidate that scores below a prefix that was
        # already pruned would bias the sample, so the slot is masked instead.
        is_live &= _is_at_least(scores, beams.threshold)[:k]
    # A masked slot copies the best candidate, so that the model sees only possible prefixes.
    best = jnp.where(is_live, best[:k], best[0])
    # The pruned probability has three parts: what earlier steps pruned, the children that were not
    # candidates, and the candidates that were not kept.
    pruned = (
        beams.log_rest[None],
        beams.log_probs.rounded + children.log_rest,
        log_probs.rounded.at[best].set(-np.inf),
    )
    best_pruned = scores.map(lambda x: x[k])
    kept = beams._replace(
        log_probs=log_probs.map(lambda x: gather_clipped(x, best)).where(is_live),
        scores=scores.map(lambda x: x[:k]).where(is_live),
        log_rest=jax.nn.logsumexp(lax.stop_gradient(jnp.concatenate(pruned))),
        # A prefix has the score of its best completion, so the best sequence that was not drawn
        # has the score of the best pruned prefix, and there is no need to expand it.
        threshold=_select(_is_at_least(best_pruned, beams.threshold), best_pruned, beams.threshold),
    )
    parents = jnp.minimum(best // count, k - 1)  # the two padding candidates belong to no beam
    return kept, Backpointers(parents, gather_clipped(children.values.ravel(), best))


@compiled("method")
def backtrack(beams: BeamState, backpointers: Backpointers, method: Method) -> tuple[Any, Report]:
    """Rebuild the sequences from the final state and the `[steps, k]` backpointers.

    Returns the sample and its fault report. The sample is a `Subset` for the stochastic method, a
    `Beam` for the plain one, and `Draws` for the ancestral one.
    """

    def step_back(slots: Array, step: Backpointers) -> tuple[Array, Array]:
        return gather_clipped(step.parents, slots), gather_clipped(step.tokens, slots)

    log_probs = beams.log_probs.rounded
    is_live = log_probs != -np.inf
    slots = lax.iota(np.int32, len(log_probs))
    final_slots = varying_like(
        jnp.where(is_live, slots, is_live.argmax().astype(np.int32)), backpointers
    )
    _, tokens = lax.scan(step_back, final_slots, backpointers, reverse=True)
    # A masked slot repeats the first live sequence. Among independent draws, that sequence would
    # then count twice, so there a masked slot gets `BAD_INDEX`. After a fault, every slot does.
    is_invalid = (beams.fault != 0) | (~is_live[:, None] & (method == "ancestral"))
    values = jnp.where(is_invalid, BAD_INDEX, tokens.T)
    has_bad_logits = (beams.fault != 0) & (beams.fault != Fault.DEAD_END)
    log_probs = jnp.where(has_bad_logits, np.nan, log_probs)
    beam = Beam(values, log_probs, log_probs != -np.inf, beams.log_rest)
    samples = {
        "plain": beam,
        "stochastic": Subset(*beam, beams.threshold.rounded),
        "ancestral": Draws(*beam[:2]),
    }
    fault = RowFaults(beams.fault, beams.faulty_step, (len(tokens),))
    return samples[method], report_worst(fault, preposition="at step")
