"""The steps that all estimators share, which turn a formula into a differentiable surrogate.

A sample holds k values. They are independent in `Draws`, and distinct in a `Subset` or a `Beam`.

An estimator's formula gives two vectors, called its terms. With the weights w, `sum(w * cost)`
estimates the expected cost. With the score coefficients c, `sum(c * grad(log_prob))` estimates the
part of its gradient that comes from the distribution. `surrogate` equals the first sum, and its
gradient is the second sum plus `sum(w * grad(cost))`.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.compilation import compiled
from jaxsample._src.checks.faults import Fault, Report, fault_where, report_worst
from jaxsample._src.sampling.subsets import Draws
from jaxsample.estimators._rule import Rule, Sample, Terms

# The probabilities of a sample and of all that it leaves out must add up to 1 within this margin.
_TOTAL_PROBABILITY_TOLERANCE = 1e-2


def read_baseline(baseline: Any, sample: Sample) -> tuple[bool, Any]:
    """Split the `baseline` argument, which is a flag or numbers from any array library, in two.

    The first result is `from_others` for `compute_terms`. The second is the user's own baseline,
    unconverted, or None if the argument was a flag. It replaces the estimator's, so `from_others`
    is then False, and the caller must subtract it from the costs that `compute_terms` gets.
    """
    is_flag = isinstance(baseline, bool) or str(getattr(baseline, "dtype", "")).endswith("bool")
    if is_flag or baseline is None:
        return bool(baseline), None
    batch_shape, shape = tuple(sample.log_probs.shape[:-1]), tuple(np.shape(baseline))
    if shape not in ((), batch_shape):
        raise ValueError(
            f"baseline must be True, False, a number, or have the batch shape {batch_shape}, got "
            f"shape {shape}. One that depended on the values drawn would bias the gradient"
        )
    return False, baseline


@compiled("rule", "from_others")
def compute_terms(
    rule: Rule, sample: Sample, costs: Array, from_others: bool
) -> tuple[Terms, Report]:
    """The `[*batch, k]` weights and score coefficients, and a report of the sample's faults.

    The terms carry no gradient. With `from_others`, the coefficients include the baseline that the
    estimator takes from the other values' costs. Without it, they have no baseline.
    """
    if costs.shape != sample.log_probs.shape:
        raise ValueError(f"costs must have shape {sample.log_probs.shape}, got {costs.shape}")
    sample = sample._replace(values=None)  # no formula reads them, so they need not be mapped
    sample, costs = lax.stop_gradient((sample, costs))
    costs = jnp.where(sample_mask(sample), costs, 0).astype(
        jnp.result_type(costs, sample.log_probs)
    )
    formula = functools.partial(rule.function, **dict(rule.flags))
    for _ in costs.shape[:-1]:
        formula = jax.vmap(formula)
    weights, coefficients = formula(sample, costs)
    if not from_others or costs.shape[-1] == 1:  # a single value has no others for a baseline
        # The formula's coefficients always include its baseline. XLA drops the unused computation.
        coefficients = weights * costs
    return (weights, coefficients), _check_sample(rule, sample)


def _check_sample(rule: Rule, sample: Sample) -> Report:
    """Report a sample that would bias the estimate."""
    if isinstance(sample, Draws):
        return report_worst(fault_where(~sample_mask(sample).all(axis=-1), Fault.DEAD_DRAW))
    # A repeated value counts twice in this total, and a dropped dead end does not count at all.
    total = jnp.exp(sample.log_probs).sum(axis=-1) + jnp.exp(sample.log_rest)
    faults = [fault_where(~(abs(total - 1) < _TOTAL_PROBABILITY_TOLERANCE), Fault.NOT_DISTINCT)]
    if rule.needs_whole_support:
        faults.append(fault_where(sample.log_rest > -np.inf, Fault.PARTIAL_SUPPORT))
    return report_worst(*faults)


def sample_mask(sample: Sample) -> Any:
    """Which slots hold a value, as an array or a tensor. `Draws` marks the others with -inf."""
    return sample.log_probs != -np.inf if isinstance(sample, Draws) else sample.mask


def surrogate(
    xp: ModuleType,
    stop_gradient: Callable[[Any], Any],
    sample: Sample,
    costs: Any,
    terms: tuple[Any, Any],
) -> Any:
    """An expression equal to `sum(w * cost)`, whose derivatives estimate the expected cost's.

    This holds for derivatives of every order. `xp` is `jax.numpy` or `torch`, the arrays belong to
    that library, and `stop_gradient` is its function for stopping gradients.
    """
    weights, coefficients = terms
    mask = sample_mask(sample)
    log_probs, costs = xp.where(mask, sample.log_probs, 0), xp.where(mask, costs, 0)
    # `ratio` is p / stop_gradient(p). It equals 1, and has the derivatives of p, divided by p.
    ratio = xp.exp(log_probs - stop_gradient(log_probs))
    # `change` equals 0, and carries the derivatives of the costs. The result is a regrouping of
    # `ratio * w * cost + (ratio - 1) * (c - w * stop_gradient(cost))`. In that form, the gradient
    # would add `w * cost` to c and subtract it again, which loses c if the costs are large.
    change = weights * (costs - stop_gradient(costs))
    return (weights * stop_gradient(costs) + (ratio - 1) * coefficients + ratio * change).sum(-1)
