"""`jaxsample.estimators` on tensors, with derivatives of any order through torch's autograd."""

from typing import Any

import torch
from torch.utils import _pytree

from jaxsample._checks import enforce
from jaxsample._inputs import is_list_of_numbers
from jaxsample.estimators import _rules, _tools
from jaxsample.estimators._rules import Sample
from jaxsample.estimators._surrogates import Estimators
from torch_compat._bridge.dlpack import as_tensor, call_jax

__all__ = [
    "average",
    "exact",
    "leave_one_out",
    "priority",
    "sum_and_sample",
    "unordered_set",
    "weights",
]


def weights(sample: Sample, estimator: str | None = None, *, check: bool = True) -> torch.Tensor:
    """The weight that an estimator gives each value, for `average`. They carry no gradient."""
    name = estimator or _rules.usual_estimator(sample)
    _rules.require_kind(name, sample)
    return _terms(name, sample, sample.log_probs, False, check)[0]


def average(weights: torch.Tensor, values: Any) -> Any:
    """The Monte Carlo estimate of each `[*batch, k, ...]` tensor in the pytree `values`."""
    return _pytree.tree_map(
        lambda leaf: _tools.weighted_sum(torch, weights, as_tensor(leaf)),
        values,
        is_leaf=is_list_of_numbers,
    )


def _terms(name: str, sample: Sample, costs: torch.Tensor, baseline: bool, check: bool) -> Any:
    def compute(sample: Sample, costs: Any) -> Any:
        return enforce(f"estimators.{name}", _rules.terms(name, sample, costs, baseline), check)

    return call_jax(compute, sample._replace(values=None), costs)


def _wide_terms(name: str, sample: Sample, costs: torch.Tensor, baseline: bool, check: bool) -> Any:
    """Coefficients are linear in the costs, so only their differences need to fit float32."""
    if costs.shape != sample.log_probs.shape:
        return _terms(name, sample, costs, baseline, check)  # which says so
    costs, mask = costs.detach(), _rules.mask_of(sample)
    origin = costs.gather(-1, sample.log_probs.argmax(-1, keepdim=True))
    gaps = torch.where(mask, costs - origin, 0)
    scale = gaps.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(costs.dtype).tiny)
    weights, of_gaps = _terms(name, sample, gaps / scale, baseline, check)
    _, of_ones = _terms(name, sample, torch.ones_like(costs), baseline, False)
    return weights, scale * of_gaps + origin * of_ones


def _evaluate(name: str, sample: Sample, costs: Any, baseline: Any, check: bool) -> torch.Tensor:
    _rules.require_kind(name, sample)
    costs = as_tensor(costs).to(sample.log_probs.device)
    are_large_integers = not costs.is_floating_point() and (costs.double().abs() > 2**24).any()
    floats = torch.float64 if are_large_integers else sample.log_probs.dtype
    costs = costs.to(torch.promote_types(costs.dtype, floats))
    compute = _wide_terms if costs.dtype == torch.float64 else _terms
    from_others, given = _rules.read_baseline(baseline, sample)
    advantages = costs if given is None else costs - as_tensor(given).to(costs)[..., None]
    terms = compute(name, sample, advantages, from_others, check)
    return _rules.surrogate(torch, torch.detach, sample, costs, terms)


_estimators = Estimators(_evaluate)
unordered_set = _estimators.unordered_set
priority = _estimators.priority
sum_and_sample = _estimators.sum_and_sample
leave_one_out = _estimators.leave_one_out
exact = _estimators.exact
