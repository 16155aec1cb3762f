"""Expectations over discrete choices, and their derivatives of any order, from k samples.

Each estimator returns a surrogate, which is a scalar for each batch row. Its value estimates the
expected cost, and its derivatives estimate those of the expected cost. Costs may depend on the
parameters, or be other surrogates. Costs in masked slots are ignored.
"""

from jaxsample.estimators import _estimators
from jaxsample.estimators._averages import average
from jaxsample.estimators._estimators import *  # noqa: F403
from jaxsample.estimators._evaluate import weights
from jaxsample.estimators._gradient_moments import Moments, gradient_moments
from jaxsample.estimators._merge_repeats import Merged, merge

__all__ = ["Merged", "Moments", "average", "gradient_moments", "merge", "weights"]
__all__ += _estimators.__all__
