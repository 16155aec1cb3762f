"""The JAX side of the estimators: it reads their arguments and builds the compiled surrogate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample._src.backend.compilation import compiled
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import Report
from jaxsample._src.inputs.weights_and_logits import read_narrowed
from jaxsample._src.types import ArrayInput
from jaxsample.estimators._rule import RULES, Estimator, Rule, Sample, Terms, rule_for_weights
from jaxsample.estimators._surrogate import compute_terms, read_baseline, surrogate


def estimator(
    *needs: type,
    takes_baseline: bool = False,
    takes_check: bool = True,
    needs_whole_support: bool = False,
) -> Callable[[Callable[..., Terms]], Estimator]:
    """A decorator that turns an estimator's formula for one row into its public JAX function.

    It also records the formula in `RULES`, from which the torch function is made. The arguments
    are the attributes of `Rule` that have the same names.
    """

    def register(function: Callable[..., Terms]) -> Estimator:
        rule = Rule(function, needs, takes_baseline, takes_check, needs_whole_support)
        RULES[rule.name] = rule
        return rule.as_estimator(_evaluate, "jaxsample.estimators")

    return register


def _evaluate(
    rule: Rule, sample: Sample, costs: ArrayInput, baseline: ArrayInput | None, check: Check
) -> Array:
    from_others, given = read_baseline(baseline, sample)
    given = None if given is None else read_narrowed(given, "baseline")
    outcome = _surrogate(rule, sample, *read_narrowed(costs, "costs"), given, from_others)
    return enforce(f"estimators.{rule.name}", outcome, check)


@compiled("rule", "from_others")
def _surrogate(
    rule: Rule,
    sample: Sample,
    costs: Array,
    residuals: Array | None,
    baseline: tuple[Array, Array | None] | None,
    from_others: bool,
) -> tuple[Array, Report]:
    """The surrogate and the report of faults, for costs that may be too precise for float32.

    Args:
        rule: The estimator.
        sample: The sample that the costs belong to.
        costs: `[*batch, k]`, in a dtype that JAX holds.
        residuals: What the costs lost in being narrowed to float32, or None if they were not.
        baseline: The caller's own baseline and its residual in the same sense, or None.
        from_others: Whether the estimator takes a baseline from the other values' costs.
    """

    def terms_for(costs: Array) -> tuple[Terms, Report]:
        return compute_terms(rule, sample, costs, from_others)

    dtype = jnp.result_type(costs, sample.log_probs)
    advantages = costs.astype(dtype)  # these give the coefficients, and `costs` give the estimate
    if costs.dtype.kind in "iu" and costs.dtype.itemsize >= 4:
        # A float32 holds 24 bits, so the lowest 8 bits of a wide integer go into the residual.
        advantages, residuals = (costs - costs % 256).astype(dtype), (costs % 256).astype(dtype)
    costs = costs.astype(dtype)
    if baseline is not None:
        baseline_value, baseline_residual = baseline
        advantages -= baseline_value[..., None]
        if baseline_residual is not None:
            advantages -= baseline_residual[..., None]
    if residuals is None:
        (weights, coefficients), report = terms_for(advantages)
    else:
        # The coefficients are linear in the costs, so those of the two parts can be added. This
        # keeps the small differences between large costs, which one float32 would round away.
        both = jax.vmap(terms_for, out_axes=((None, 0), None))(jnp.stack([advantages, residuals]))
        (weights, coefficients), report = both
        coefficients = coefficients.sum(axis=0)
    return surrogate(jnp, lax.stop_gradient, sample, costs, (weights, coefficients)), report


def weights(sample: Sample, estimator: str | None = None, *, check: Check = True) -> Array:
    """The weight that an estimator gives each value, for `average`. They carry no gradient.

    Args:
        sample: A sample of the kind that the estimator needs.
        estimator: The name of an estimator, or "normalised_priority". By default it is
            "unordered_set" for a `Subset`, "leave_one_out" for `Draws` and "exact" for a `Beam`.
        check: Raise if the sample does not suit the estimator.
    """
    # The weights do not depend on the costs, so any array of the right shape stands in for them.
    rule = rule_for_weights(sample, estimator)
    unused_costs, from_others = sample.log_probs, False
    outcome = compute_terms(rule, sample, unused_costs, from_others)
    return enforce("estimators.weights", outcome, check)[0]
