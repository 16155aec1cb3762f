"""The description of an estimator, from which its JAX and torch functions are both made."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Protocol

from jax import Array

from jaxsample._src.inputs.arguments import read_flag
from jaxsample._src.sampling.subsets import Beam, Draws, Subset

Sample = Subset | Beam | Draws

Terms = tuple[Array, Array]
"""An estimator's weights and score coefficients, one of each for each value in the sample."""

Evaluate = Callable[["Rule", Sample, Any, Any, Any], Any]
"""One array library's way from `(rule, sample, costs, baseline, check)` to a surrogate."""

RULES: dict[str, "Rule"] = {}
"""Every estimator by name. Defining one adds it."""

_ARGUMENT_DOCS = {
    "costs": "The cost of each value, in the shape of the sample's `log_probs`.",
    "baseline": (
        "What is subtracted from the costs, to lower the gradient's variance. True takes it from "
        "the other values' costs, if k > 1. A number, or one for each batch row, is used as it is; "
        "it gets no gradient, and must not depend on the sample."
    ),
    "check": "Raise if the sample's probabilities do not add up to one.",
}


class Estimator(Protocol):
    """A public estimator. It returns a surrogate, as an array or as a tensor."""

    def __call__(self, *sample_and_costs: Any, **arguments: Any) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Rule:
    """An estimator's formula, and what it asks of its input.

    Attributes:
        function: Computes the `Terms` of one row from `(sample, costs)`. Any further arguments are
            keyword-only flags that default to False, and become options of the public function.
        needs: The kinds of sample for which the estimator is right. Others are refused.
        takes_baseline: Whether the caller may turn off or replace the function's own baseline.
        takes_check: Whether a sample that would bias the estimate raises, unless `check=False`.
        needs_whole_support: Whether the check also refuses a sample that leaves out any value.
        flags: The values of the function's further arguments.
    """

    function: Callable[..., Terms]
    needs: tuple[type, ...]
    takes_baseline: bool = False
    takes_check: bool = True
    needs_whole_support: bool = False
    flags: tuple[tuple[str, bool], ...] = ()

    @property
    def name(self) -> str:
        return self.function.__name__

    def with_flags(self, **flags: bool) -> "Rule":
        chosen = tuple((name, True) for name, value in flags.items() if read_flag(value, name))
        return dataclasses.replace(self, flags=chosen) if chosen else self

    def require_suitable(self, sample: object) -> None:
        if not isinstance(sample, self.needs):
            raise TypeError(
                f"{self.name} would be biased on a {type(sample).__name__}: "
                f"it needs a {' or '.join(kind.__name__ for kind in self.needs)}"
            )

    def as_estimator(self, evaluate: Evaluate, module: str) -> Estimator:
        """The public function that `module` exports, with its own signature and docstring."""
        signature = self._public_signature()
        sample_name = next(iter(signature.parameters))

        def estimator(*arguments: Any, **keywords: Any) -> Any:
            given = signature.bind(*arguments, **keywords).arguments
            sample, costs = given.pop(sample_name), given.pop("costs")
            baseline, check = given.pop("baseline", True), given.pop("check", self.takes_check)
            self.require_suitable(sample)
            return evaluate(self.with_flags(**given), sample, costs, baseline, check)

        documented = [name for name in _ARGUMENT_DOCS if name in signature.parameters]
        arguments = "".join(f"\n    {name}: {_ARGUMENT_DOCS[name]}" for name in documented)
        estimator.__doc__ = f"{inspect.getdoc(self.function)}\n\nArgs:{arguments}"
        estimator.__name__ = estimator.__qualname__ = self.name
        estimator.__module__ = module
        estimator.__signature__ = signature  # type: ignore[attr-defined]
        return estimator

    def _public_signature(self) -> inspect.Signature:
        def option(name: str, annotation: str) -> inspect.Parameter:
            kind = inspect.Parameter.KEYWORD_ONLY
            return inspect.Parameter(name, kind, default=True, annotation=annotation)

        # The annotations are text, because `help` would spell out each alias in full.
        sample, costs, *options = inspect.signature(self.function).parameters.values()
        if self.takes_baseline:
            options.append(option("baseline", "bool | ArrayInput"))
        if self.takes_check:
            options.append(option("check", "Check"))
        return inspect.Signature([sample, costs.replace(annotation="ArrayInput"), *options])


def rule_for_weights(sample: Sample, name: str | None) -> Rule:
    """The rule that `weights(sample, name)` means."""
    name = name or {Draws: "leave_one_out", Beam: "exact"}.get(type(sample), "unordered_set")
    rules = RULES | {"normalised_priority": RULES["priority"].with_flags(normalise=True)}
    if name not in rules:
        raise ValueError(f"estimator must be one of {', '.join(rules)}, got {name!r}")
    rules[name].require_suitable(sample)
    return rules[name]
