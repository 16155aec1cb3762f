"""The estimators on JAX arrays."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsample._checks import enforce
from jaxsample._inputs import read_data
from jaxsample._mesh import compiled
from jaxsample.estimators import _rules
from jaxsample.estimators._rules import Sample


def evaluate(name: str, sample: Sample, costs: Any, baseline: bool, check: bool) -> Array:
    _rules.require_kind(name, sample)
    return enforce(_surrogate(name, sample, read_data(costs, "costs"), bool(baseline)), check)


@compiled("name", "baseline")
def _surrogate(name: str, sample: Sample, costs: Array, baseline: bool) -> tuple[Array, Array]:
    terms, fault = _rules.terms(name, sample, costs, baseline)
    costs = costs.astype(terms[1].dtype)
    return _rules.surrogate(jnp, lax.stop_gradient, sample, costs, terms), fault


def weights(sample: Sample, estimator: str = "unordered_set", *, check: bool = True) -> Array:
    """The weight that an estimator gives each value, for `average`. They carry no gradient.

    Args:
        sample: A sample of the kind that the estimator needs.
        estimator: The name of an estimator, or "normalised_priority".
        check: Raise if the sample does not suit the estimator.
    """
    _rules.require_kind(estimator, sample)
    return enforce(_rules.terms(estimator, sample, sample.log_probs, False), check)[0]
