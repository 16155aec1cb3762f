"""The estimators, for any array library that can supply `evaluate`."""

from collections.abc import Callable
from typing import Any

from jaxsample._checks import Check
from jaxsample._inputs import read_flag
from jaxsample._subsets import Beam, Draws, Subset


class Estimators:
    """The public signatures, written once for JAX and for torch."""

    def __init__(self, evaluate: Callable[[str, Any, Any, Any, Any], Any]) -> None:
        self._evaluate = evaluate

    def unordered_set(
        self, subset: Subset, costs: Any, *, baseline: Any = True, check: Check = True
    ) -> Any:
        """The unordered set estimator (Kool et al., 2020): unbiased, and the one to try first.

        Args:
            subset: k values drawn without replacement.
            costs: The cost of each, in the shape of `subset.log_probs`.
            baseline: What is subtracted from the costs, to lower the gradient's variance. True
                takes it from the other samples' costs, if k > 1. A number, or one for each batch
                row, is used as it is; it gets no gradient, and must not depend on the sample.
            check: Raise if the sample's probabilities do not add up to one.
        """
        return self._evaluate("unordered_set", subset, costs, baseline, check)

    def priority(
        self,
        subset: Subset,
        costs: Any,
        *,
        normalise: bool = False,
        baseline: Any = True,
        check: Check = True,
    ) -> Any:
        """Importance weights from the Gumbel threshold (Kool et al., 2019). Unbiased.

        With `normalise` the weights add up to one, which lowers the variance but is **biased**.
        """
        name = "normalised_priority" if read_flag(normalise, "normalise") else "priority"
        return self._evaluate(name, subset, costs, baseline, check)

    def sum_and_sample(self, subset: Subset, costs: Any, *, check: Check = True) -> Any:
        """An exact sum over the first k - 1 values, with the last for all the rest. Unbiased."""
        return self._evaluate("sum_and_sample", subset, costs, False, check)

    def leave_one_out(self, draws: Draws, costs: Any) -> Any:
        """REINFORCE on independent draws, with the others' mean cost as a baseline. Unbiased.

        Draws with a dead end among them give NaN.
        """
        return self._evaluate("leave_one_out", draws, costs, True, False)

    def exact(self, sample: Subset | Beam, costs: Any, *, check: Check = True) -> Any:
        """The expectation itself. The sample must cover the whole support."""
        return self._evaluate("exact", sample, costs, False, check)
