"""What all estimators share: from a rule's terms to a surrogate that can be differentiated.

An estimator is given by two vectors. With the weights w, `sum(w * cost)` estimates the expected
cost. With the score coefficients c, `sum(c * grad(log_prob))` estimates the part of its gradient
that comes from the distribution. `surrogate` is an expression with exactly that value and gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.compilation import compiled
from jaxsample._src.checks.faults import Fault, Report, fault_where, report_worst
from jaxsample._src.sampling.subsets import Draws
from jaxsample.estimators._rule import Rule, Sample, Terms

_MASS_TOLERANCE = 1e-2


def read_baseline(baseline: Any, sample: Sample) -> tuple[bool, Any]:
    """Whether the other samples' costs are the baseline, and any number given in their place."""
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


@compiled("rule", "baseline")
def compute_terms(rule: Rule, sample: Sample, costs: Array, baseline: bool) -> tuple[Terms, Report]:
    """`[*batch, k]` weights and coefficients, which are constants."""
    if costs.shape != sample.log_probs.shape:
        raise ValueError(f"costs must have shape {sample.log_probs.shape}, got {costs.shape}")
    sample, costs = lax.stop_gradient((sample._replace(values=None), costs))
    costs = jnp.where(mask_of(sample), costs, 0).astype(jnp.result_type(costs, sample.log_probs))
    on_rows = functools.partial(rule.function, **dict(rule.flags))
    for _ in costs.shape[:-1]:
        on_rows = jax.vmap(on_rows)
    weights, coefficients = on_rows(sample, costs)
    if not baseline or costs.shape[-1] == 1:  # one sample has no other to take a baseline from
        coefficients = weights * costs
    return (weights, coefficients), _check_sample(rule, sample)


def _check_sample(rule: Rule, sample: Sample) -> Report:
    if isinstance(sample, Draws):
        return report_worst(fault_where(~mask_of(sample).all(axis=-1), Fault.DEAD_DRAW))
    total = jnp.exp(sample.log_probs).sum(axis=-1) + jnp.exp(sample.log_rest)
    faults = [fault_where(~(abs(total - 1) < _MASS_TOLERANCE), Fault.NOT_DISTINCT)]
    if rule.needs_whole_support:
        faults.append(fault_where(sample.log_rest > -np.inf, Fault.PARTIAL_SUPPORT))
    return report_worst(*faults)


def mask_of(sample: Sample) -> Any:
    return sample.log_probs != -np.inf if isinstance(sample, Draws) else sample.mask


def surrogate(
    xp: Any, constant: Callable[[Any], Any], sample: Sample, costs: Any, terms: Any
) -> Any:
    """A value of sum(w f), whose derivatives of every order estimate the expectation's.

    `xp` is `jax.numpy` or `torch`, and `constant` is its way to stop gradients.
    """
    weights, coefficients = terms
    mask = mask_of(sample)
    log_probs, costs = xp.where(mask, sample.log_probs, 0), xp.where(mask, costs, 0)
    ratio = xp.exp(log_probs - constant(log_probs))  # one, with the derivatives of p / p
    # Grouped so that the gradient in log p is c itself, not a difference of large terms.
    change = weights * (costs - constant(costs))
    return (weights * constant(costs) + (ratio - 1) * coefficients + ratio * change).sum(-1)
