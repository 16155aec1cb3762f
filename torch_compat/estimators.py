"""`jaxsample.estimators` for tensors, with derivatives of any order through torch's autograd.

The estimators are `unordered_set`, `priority`, `sum_and_sample`, `leave_one_out` and `exact`. The
end of this module makes one from each of the core's `RULES`.

JAX computes each estimator's terms, which are constants: a weight and a score coefficient for each
value in the sample. torch builds the differentiable surrogate from them.
"""

from typing import TYPE_CHECKING, Any

import torch
from jax import Array
from torch.utils import _pytree

from jaxsample._interop import (
    RULES,
    AnyArray,
    ArrayInput,
    Estimator,
    Rule,
    Sample,
    compute_terms,
    enforce,
    is_list_of_numbers,
    read_baseline,
    rule_for_weights,
    sample_mask,
    surrogate,
    weighted_sum,
)
from torch_compat._bridge.dlpack import as_tensor, call_jax

__all__ = ["average", "weights"]
__all__.extend(RULES)


def weights(sample: Sample, estimator: str | None = None, *, check: bool = True) -> torch.Tensor:
    """The weight that an estimator gives each value, for `average`. Weights carry no gradient.

    By default, the estimator is `unordered_set` for a `Subset`, `leave_one_out` for `Draws`, and
    `exact` for a `Beam`.
    """
    rule = rule_for_weights(sample, estimator)
    unused_costs = sample.log_probs  # The weights do not depend on the costs, so any will do.
    return _terms_in_jax(rule, sample, unused_costs, from_others=False, check=check)[0]


def average(weights: torch.Tensor, values: Any) -> Any:
    """The Monte Carlo estimate of each `[*batch, k, ...]` tensor in the pytree `values`."""
    return _pytree.tree_map(
        lambda leaf: weighted_sum(torch, weights, as_tensor(leaf)),
        values,
        is_leaf=is_list_of_numbers,
    )


def _terms_in_jax(
    rule: Rule, sample: Sample, costs: torch.Tensor, from_others: bool, check: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rule's weights and score coefficients, as `[*batch, k]` tensors with no gradient.

    `from_others` says whether each value takes a baseline from the other values' costs.
    """

    def compute(sample: Sample, costs: AnyArray) -> tuple[Array, Array]:
        return enforce(
            f"estimators.{rule.name}", compute_terms(rule, sample, costs, from_others), check
        )

    # The terms do not depend on the sample's values, so those are not passed to JAX.
    return call_jax(compute, sample._replace(values=None), costs)


def _terms_for_float64(
    rule: Rule, sample: Sample, costs: torch.Tensor, from_others: bool, check: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `_terms_in_jax`, for float64 costs whose size or precision may be beyond float32.

    The coefficients are linear in the costs. So each row is written as `origin + scale * x`,
    where `origin` is the cost of its likeliest value and `x` lies in [-1, 1]. JAX computes the
    coefficients for `x` and for costs of one, and they are combined in float64.
    """
    if costs.shape != sample.log_probs.shape:
        return _terms_in_jax(rule, sample, costs, from_others, check)  # raises the shape error
    costs, mask = costs.detach(), sample_mask(sample)
    origin = costs.gather(-1, sample.log_probs.argmax(-1, keepdim=True))
    differences = torch.where(mask, costs - origin, 0)
    scale = differences.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(costs.dtype).tiny)
    weights, difference_coefficients = _terms_in_jax(
        rule, sample, differences / scale, from_others, check
    )
    _, unit_coefficients = _terms_in_jax(
        rule, sample, torch.ones_like(costs), from_others, check=False
    )
    return weights, scale * difference_coefficients + origin * unit_coefficients


def _evaluate(
    rule: Rule, sample: Sample, costs: ArrayInput, baseline: ArrayInput | None, check: bool
) -> torch.Tensor:
    """The rule's surrogate for these costs. Every public estimator calls this."""
    costs = as_tensor(costs).to(sample.log_probs.device)
    # float32 holds every integer only up to 2**24.
    are_large_integers = not costs.is_floating_point() and (costs.double().abs() > 2**24).any()
    float_dtype = torch.float64 if are_large_integers else sample.log_probs.dtype
    costs = costs.to(torch.promote_types(costs.dtype, float_dtype))
    compute = _terms_for_float64 if costs.dtype == torch.float64 else _terms_in_jax
    from_others, given_baseline = read_baseline(baseline, sample)
    # A given baseline belongs only in the score coefficients. The estimate itself is of the costs.
    advantages = (
        costs if given_baseline is None else costs - as_tensor(given_baseline).to(costs)[..., None]
    )
    terms = compute(rule, sample, advantages, from_others, check)
    return surrogate(torch, torch.detach, sample, costs, terms)


globals().update({name: rule.as_estimator(_evaluate, __name__) for name, rule in RULES.items()})

if TYPE_CHECKING:  # type checkers cannot see the names that the line above defines

    def __getattr__(name: str) -> Estimator: ...
