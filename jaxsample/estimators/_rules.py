"""Each estimator's weights w and score coefficients c, and the surrogate that they share.

After Kool, van Hoof and Welling: "Stochastic Beams and Where to Find Them" (2019) and
"Estimating Gradients for Discrete Random Variables by Sampling without Replacement" (2020).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._faults import Fault, Report, flag, worst
from jaxsample._mesh import compiled
from jaxsample._subsets import Beam, Draws, Subset
from jaxsample.estimators import _unordered

Sample = Subset | Beam | Draws
Terms = tuple[Array, Array]

_MASS_TOLERANCE = 1e-2


def _unordered_set(subset: Subset, costs: Array) -> Terms:
    return _unordered.terms(subset.log_probs, subset.mask, subset.log_rest, costs)


def _priority_weights(subset: Subset) -> Terms:
    """p, and what dividing by the chance of inclusion adds to it."""
    rates = jnp.exp(subset.log_probs - subset.threshold)
    extra = jnp.exp(subset.threshold) * _unordered.hazard(rates)
    return jnp.exp(subset.log_probs), jnp.where(subset.mask, extra, 0)


def _priority(subset: Subset, costs: Array) -> Terms:
    p, extra = _priority_weights(subset)
    weights = p + extra
    return weights, weights * (costs * (1 + extra) - (weights * costs).sum())


def _normalised_priority(subset: Subset, costs: Array) -> Terms:
    p, extra = _priority_weights(subset)
    total = (p + extra).sum()
    weights = (p + extra) / total
    return weights, (p + extra) * (costs - (weights * costs).sum()) / (total - extra)


def _sum_and_sample(subset: Subset, costs: Array) -> Terms:
    weights = jnp.exp(subset.log_probs).at[-1].add(jnp.exp(subset.log_rest))
    return weights, weights * costs


def _leave_one_out(draws: Draws, costs: Array) -> Terms:
    k = len(costs)
    centred = costs - costs[0]  # so that the mean of large costs does not round their differences
    weights = jnp.where(mask_of(draws).all(), jnp.full_like(costs, 1 / k), np.nan)
    return weights, (centred - centred.mean()) / max(k - 1, 1)


def _exact(sample: Subset | Beam, costs: Array) -> Terms:
    weights = jnp.exp(sample.log_probs)
    return weights, weights * costs


_RULES: dict[str, tuple[Callable[[Any, Array], Terms], tuple[type, ...]]] = {
    "unordered_set": (_unordered_set, (Subset,)),
    "priority": (_priority, (Subset,)),
    "normalised_priority": (_normalised_priority, (Subset,)),
    "sum_and_sample": (_sum_and_sample, (Subset,)),
    "leave_one_out": (_leave_one_out, (Draws,)),
    "exact": (_exact, (Subset, Beam)),
}


def usual_estimator(sample: Sample) -> str:
    return {Draws: "leave_one_out", Beam: "exact"}.get(type(sample), "unordered_set")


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


def require_kind(name: str, sample: Any) -> None:
    if name not in _RULES:
        raise ValueError(f"estimator must be one of {', '.join(_RULES)}, got {name!r}")
    kinds = _RULES[name][1]
    if not isinstance(sample, kinds):
        raise TypeError(
            f"{name} would be biased on a {type(sample).__name__}: "
            f"it needs a {' or '.join(kind.__name__ for kind in kinds)}"
        )


@compiled("name", "baseline")
def terms(name: str, sample: Sample, costs: Array, baseline: bool) -> tuple[Terms, Report]:
    """`[*batch, k]` weights and coefficients, which are constants."""
    if costs.shape != sample.log_probs.shape:
        raise ValueError(f"costs must have shape {sample.log_probs.shape}, got {costs.shape}")
    sample, costs = lax.stop_gradient((sample._replace(values=None), costs))
    costs = jnp.where(mask_of(sample), costs, 0).astype(jnp.result_type(costs, sample.log_probs))
    rule = _RULES[name][0]
    for _ in costs.shape[:-1]:
        rule = jax.vmap(rule)
    weights, coefficients = rule(sample, costs)
    if not baseline or costs.shape[-1] == 1:  # one sample has no other to take a baseline from
        coefficients = weights * costs
    return (weights, coefficients), _fault(name, sample)


def _fault(name: str, sample: Sample) -> Report:
    if isinstance(sample, Draws):
        return worst(flag(~mask_of(sample).all(axis=-1), Fault.DEAD_DRAW))
    total = jnp.exp(sample.log_probs).sum(axis=-1) + jnp.exp(sample.log_rest)
    faults = [flag(~(abs(total - 1) < _MASS_TOLERANCE), Fault.NOT_DISTINCT)]
    if name == "exact":
        faults.append(flag(sample.log_rest > -np.inf, Fault.PARTIAL_SUPPORT))
    return worst(*faults)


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
