"""The estimators. Each is one function, from one row's sample and costs to its terms.

The terms are a weight and a score coefficient for each of the k values: see `_surrogate`. The
coefficients include the estimator's own baseline, and must be linear in the costs. Costs in masked
slots arrive as zero.

`@estimator` turns such a function into the public one, which adds batch axes, derivatives, checks
and `baseline=`. With its name in `__all__`, it is exported for JAX and for torch.

The formulas are from Kool, van Hoof and Welling: "Stochastic Beams and Where to Find Them" (2019)
and "Estimating Gradients for Discrete Random Variables by Sampling without Replacement" (2020).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.sampling.subsets import Beam, Draws, Subset
from jaxsample.estimators._evaluate import estimator
from jaxsample.estimators._quadrature import unordered_set_terms, z_over_expm1
from jaxsample.estimators._rule import Terms
from jaxsample.estimators._surrogate import sample_mask

__all__ = ["exact", "leave_one_out", "priority", "sum_and_sample", "unordered_set"]


@estimator(Subset, takes_baseline=True)
def unordered_set(subset: Subset, costs: Array) -> Terms:
    """The unordered set estimator (Kool et al., 2020): unbiased, and the one to try first."""
    return unordered_set_terms(subset.log_probs, subset.mask, subset.log_rest, costs)


@estimator(Subset, takes_baseline=True)
def priority(subset: Subset, costs: Array, *, normalise: bool = False) -> Terms:
    """Importance weights from the Gumbel threshold (Kool et al., 2019). Unbiased.

    With `normalise` the weights add up to one, which lowers the variance but is **biased**.
    """
    # A weight is p divided by the chance of inclusion. Its excess over p is computed directly,
    # because the baseline needs it, and subtracting p would lose its precision.
    rates = jnp.exp(subset.log_probs - subset.threshold)
    excess = jnp.where(subset.mask, jnp.exp(subset.threshold) * z_over_expm1(rates), 0)
    weights = jnp.exp(subset.log_probs) + excess
    if not normalise:
        return weights, weights * (costs * (1 + excess) - (weights * costs).sum())
    total = weights.sum()
    shares = weights / total
    return shares, weights * (costs - (shares * costs).sum()) / (total - excess)


@estimator(Subset)
def sum_and_sample(subset: Subset, costs: Array) -> Terms:
    """An exact sum over the first k - 1 values, with the last for all the rest. Unbiased."""
    weights = jnp.exp(subset.log_probs).at[-1].add(jnp.exp(subset.log_rest))
    return weights, weights * costs


@estimator(Draws, takes_check=False)
def leave_one_out(draws: Draws, costs: Array) -> Terms:
    """REINFORCE on independent draws, with the others' mean cost as a baseline. Unbiased.

    Draws with a dead end among them give NaN.
    """
    k = len(costs)
    centred = costs - costs[0]  # so that the mean of large costs does not round their differences
    weights = jnp.where(sample_mask(draws).all(), jnp.full_like(costs, 1 / k), np.nan)
    return weights, (centred - centred.mean()) / max(k - 1, 1)


@estimator(Subset, Beam, needs_whole_support=True)
def exact(sample: Subset | Beam, costs: Array) -> Terms:
    """The expectation itself. The sample must cover the whole support, or the check raises."""
    weights = jnp.exp(sample.log_probs)
    return weights, weights * costs
