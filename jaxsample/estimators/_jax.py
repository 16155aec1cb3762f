"""The estimators on JAX arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample._src.backend.compilation import compiled
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import Report
from jaxsample._src.inputs.weights import read_narrowed
from jaxsample.estimators._rule import RULES, Estimator, Rule, Sample, Terms, rule_for_weights
from jaxsample.estimators._surrogate import compute_terms, read_baseline, surrogate


def estimator(
    *needs: type,
    takes_baseline: bool = False,
    takes_check: bool = True,
    needs_whole_support: bool = False,
) -> Callable[[Callable[..., Terms]], Estimator]:
    """Register a function of one row as a `Rule`, and put the public JAX function in its place."""

    def register(function: Callable[..., Terms]) -> Estimator:
        rule = Rule(function, needs, takes_baseline, takes_check, needs_whole_support)
        RULES[rule.name] = rule
        return rule.as_estimator(_evaluate, "jaxsample.estimators")

    return register


def _evaluate(rule: Rule, sample: Sample, costs: Any, baseline: Any, check: Check) -> Array:
    from_others, given = read_baseline(baseline, sample)
    given = None if given is None else read_narrowed(given, "baseline")
    outcome = _surrogate(rule, sample, *read_narrowed(costs, "costs"), given, from_others)
    return enforce(f"estimators.{rule.name}", outcome, check)


@compiled("rule", "from_others")
def _surrogate(
    rule: Rule,
    sample: Sample,
    costs: Array,
    residuals: Array | None,
    baseline: tuple[Array, Array | None] | None,
    from_others: bool,
) -> tuple[Array, Report]:
    def terms(costs: Array) -> tuple[Terms, Report]:
        return compute_terms(rule, sample, costs, from_others)

    dtype = jnp.result_type(costs, sample.log_probs)
    advantages = costs.astype(dtype)
    if costs.dtype.kind in "iu" and costs.dtype.itemsize >= 4:  # too many bits for one float
        advantages, residuals = (costs - costs % 256).astype(dtype), (costs % 256).astype(dtype)
    costs = costs.astype(dtype)
    if baseline is not None:
        advantages -= baseline[0][..., None]
        if baseline[1] is not None:
            advantages -= baseline[1][..., None]
    if residuals is None:
        (weights, coefficients), report = terms(advantages)
    else:  # coefficients are linear in the costs, so large ones can keep their differences
        both = jax.vmap(terms, out_axes=((None, 0), None))(jnp.stack([advantages, residuals]))
        (weights, coefficients), report = both
        coefficients = coefficients.sum(axis=0)
    return surrogate(jnp, lax.stop_gradient, sample, costs, (weights, coefficients)), report


def weights(sample: Sample, estimator: str | None = None, *, check: Check = True) -> Array:
    """The weight that an estimator gives each value, for `average`. They carry no gradient.

    Args:
        sample: A sample of the kind that the estimator needs.
        estimator: The name of an estimator, or "normalised_priority". By default it is
            "unordered_set" for a `Subset`, "leave_one_out" for `Draws` and "exact" for a `Beam`.
        check: Raise if the sample does not suit the estimator.
    """
    outcome = compute_terms(rule_for_weights(sample, estimator), sample, sample.log_probs, False)
    return enforce("estimators.weights", outcome, check)[0]
