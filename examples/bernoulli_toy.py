"""The gradient variance of each estimator against k, on the toy of Kool et al. (2020).

Three Bernoulli(sigmoid(eta)) variables share eta, and the cost is their squared distance from a
target. Usage: python examples/bernoulli_toy.py [plot.png] [k ...]
"""

import sys

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

import jaxsample as js
from jaxsample import estimators

TARGET = jnp.array([0.6, 0.51, 0.48])
ETAS = jnp.array([0.0, -4.0])


def cost(bits):
    return ((bits - TARGET) ** 2).sum(-1)


def distinct(key, eta, k):
    subset = js.joint_without_replacement(key, k, bernoulli_logits=jnp.full(3, eta))
    return estimators.unordered_set(subset, cost(subset.values))


def independent(key, eta, k):
    bits = js.with_replacement(key, k, logits=jnp.tile(jnp.array([0, eta]), (3, 1)))
    draws = js.Draws(bits.values.T, bits.log_probs.sum(0))
    return estimators.leave_one_out(draws, cost(draws.values))


def variances(method, k):
    """One for each eta."""

    def both_etas(key, etas):
        return jax.vmap(lambda eta: method(key, eta, k))(etas).sum()

    moments = estimators.gradient_moments(
        jax.random.key(0), both_etas, ETAS, 200_000, batch_size=4000
    )
    return moments.variance.tolist()


path = sys.argv[1] if len(sys.argv) > 1 else "bernoulli_toy.png"
ks = [int(k) for k in sys.argv[2:]] or range(2, 8)  # at k = 8 a subset is the whole support
figure = Figure(figsize=(8, 3.2), layout="constrained")
panels = figure.subplots(1, 2)
for name, method in {"unordered_set": distinct, "leave_one_out": independent}.items():
    results = [variances(method, k) for k in ks]
    for axes, eta, line in zip(panels, ETAS, zip(*results, strict=True), strict=True):
        axes.plot(ks, line, "o-", label=name)
        axes.set(title=f"eta = {eta:g}", xlabel="k", yscale="log")
        print(f"eta = {eta:g}, {name}:", *(f"{variance:.3g}" for variance in line))
panels[0].set_ylabel("Gradient variance")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
figure.savefig(path, dpi=100)
