"""Expectations over discrete choices, and their derivatives of any order, from k samples.

Each estimator returns a surrogate: a scalar, or one for each batch row. Its value estimates the
expected cost, and it is differentiated as the expectation would be. Costs may depend on the
parameters, or be other surrogates. Costs in masked slots are ignored.
"""

from jaxsample.estimators._jax import evaluate as _evaluate
from jaxsample.estimators._jax import weights
from jaxsample.estimators._surrogates import Estimators as _Estimators
from jaxsample.estimators._tools import Merged, Moments, average, gradient_moments, merge

_estimators = _Estimators(_evaluate)
unordered_set = _estimators.unordered_set
priority = _estimators.priority
sum_and_sample = _estimators.sum_and_sample
leave_one_out = _estimators.leave_one_out
exact = _estimators.exact

__all__ = [
    "Merged",
    "Moments",
    "average",
    "exact",
    "gradient_moments",
    "leave_one_out",
    "merge",
    "priority",
    "sum_and_sample",
    "unordered_set",
    "weights",
]
