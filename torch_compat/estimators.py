"""`jaxsample.estimators` on tensors, with derivatives of any order through torch's autograd."""

from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree

from jaxsample._interop import (
    RULES,
    Estimator,
    Rule,
    Sample,
    compute_terms,
    enforce,
    is_list_of_numbers,
    mask_of,
    read_baseline,
    rule_for_weights,
    surrogate,
    weighted_sum,
)
from torch_compat._bridge.dlpack import as_tensor, call_jax

__all__ = ["average", "weights"]
__all__.extend(RULES)


def weights(sample: Sample, estimator: str | None = None, *, check: bool = True) -> torch.Tensor:
    """The weight that an estimator gives each value, for `average`. They carry no gradient."""
    return _terms(rule_for_weights(sample, estimator), sample, sample.log_probs, False, check)[0]


def average(weights: torch.Tensor, values: Any) -> Any:
    """The Monte Carlo estimate of each `[*batch, k, ...]` tensor in the pytree `values`."""
    return _pytree.tree_map(
        lambda leaf: weighted_sum(torch, weights, as_tensor(leaf)),
        values,
        is_leaf=is_list_of_numbers,
    )


def _terms(rule: Rule, sample: Sample, costs: torch.Tensor, baseline: bool, check: bool) -> Any:
    def compute(sample: Sample, costs: Any) -> Any:
        return enforce(
            f"estimators.{rule.name}", compute_terms(rule, sample, costs, baseline), check
        )

    return call_jax(compute, sample._replace(values=None), costs)


def _wide_terms(
    rule: Rule, sample: Sample, costs: torch.Tensor, baseline: bool, check: bool
) -> Any:
    """Coefficients are linear in the costs, so only their differences need to fit float32."""
    if costs.shape != sample.log_probs.shape:
        return _terms(rule, sample, costs, baseline, check)  # which says so
    costs, mask = costs.detach(), mask_of(sample)
    origin = costs.gather(-1, sample.log_probs.argmax(-1, keepdim=True))
    gaps = torch.where(mask, costs - origin, 0)
    scale = gaps.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(costs.dtype).tiny)
    weights, of_gaps = _terms(rule, sample, gaps / scale, baseline, check)
    _, of_ones = _terms(rule, sample, torch.ones_like(costs), baseline, False)
    return weights, scale * of_gaps + origin * of_ones


def _evaluate(rule: Rule, sample: Sample, costs: Any, baseline: Any, check: bool) -> torch.Tensor:
    costs = as_tensor(costs).to(sample.log_probs.device)
    are_large_integers = not costs.is_floating_point() and (costs.double().abs() > 2**24).any()
    floats = torch.float64 if are_large_integers else sample.log_probs.dtype
    costs = costs.to(torch.promote_types(costs.dtype, floats))
    compute = _wide_terms if costs.dtype == torch.float64 else _terms
    from_others, given = read_baseline(baseline, sample)
    advantages = costs if given is None else costs - as_tensor(given).to(costs)[..., None]
    terms = compute(rule, sample, advantages, from_others, check)
    return surrogate(torch, torch.detach, sample, costs, terms)


globals().update({name: rule.as_estimator(_evaluate, __name__) for name, rule in RULES.items()})

if TYPE_CHECKING:  # type checkers cannot see the names that the line above defines

    def __getattr__(name: str) -> Estimator: ...
