"""The estimators on JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample._checks import Check, enforce
from jaxsample._faults import Report
from jaxsample._mesh import compiled
from jaxsample._reading import read_narrowed
from jaxsample.estimators import _rules
from jaxsample.estimators._rules import Sample


def evaluate(name: str, sample: Sample, costs: Any, baseline: Any, check: Check) -> Array:
    _rules.require_kind(name, sample)
    from_others, given = _rules.read_baseline(baseline, sample)
    given = None if given is None else read_narrowed(given, "baseline")
    outcome = _surrogate(name, sample, *read_narrowed(costs, "costs"), given, from_others)
    return enforce(f"estimators.{name}", outcome, check)


@compiled("name", "from_others")
def _surrogate(
    name: str,
    sample: Sample,
    costs: Array,
    residuals: Array | None,
    baseline: tuple[Array, Array | None] | None,
    from_others: bool,
) -> tuple[Array, Report]:
    def terms(costs: Array) -> tuple[_rules.Terms, Report]:
        return _rules.terms(name, sample, costs, from_others)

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
    surrogate = _rules.surrogate(jnp, lax.stop_gradient, sample, costs, (weights, coefficients))
    return surrogate, report


def weights(sample: Sample, estimator: str | None = None, *, check: Check = True) -> Array:
    """The weight that an estimator gives each value, for `average`. They carry no gradient.

    Args:
        sample: A sample of the kind that the estimator needs.
        estimator: The name of an estimator, or "normalised_priority". By default it is
            "unordered_set" for a `Subset`, "leave_one_out" for `Draws` and "exact" for a `Beam`.
        check: Raise if the sample does not suit the estimator.
    """
    name = estimator or _rules.usual_estimator(sample)
    _rules.require_kind(name, sample)
    outcome = _rules.terms(name, sample, sample.log_probs, False)
    return enforce("estimators.weights", outcome, check)[0]
