"""A small VAE with categorical latents on scikit-learn's digits, trained with two estimators.

Usage: python examples/categorical_vae.py [plot.png] [rounds of 100 steps]
"""

import sys

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxsample as js
from jaxsample import estimators

IMAGES = jnp.asarray(load_digits().data > 7, jnp.float32)
VARIABLES, VALUES, K, BATCH = 3, 6, 8, 64
STREAM = js.streams.Shuffled(0, len(IMAGES))


def distinct(key, logits, cost):
    subset = js.joint_without_replacement(key, K, logits=logits)
    return estimators.unordered_set(subset, cost(subset.values))


def independent(key, logits, cost):
    each = js.with_replacement(key, K, logits=logits)
    draws = js.Draws(each.values.mT, each.log_probs.sum(-2))
    return estimators.leave_one_out(draws, cost(draws.values))


def negative_elbo(estimator, key, params, images):
    logits = (images @ params["encoder"]).reshape(-1, VARIABLES, VALUES)

    def reconstruction(codes):
        pixels = params["decoder"][jnp.arange(VARIABLES), codes].sum(-2)
        return (jax.nn.softplus(pixels) - pixels * images[:, None]).sum(-1)

    log_probs = jax.nn.log_softmax(logits)
    divergence = (jnp.exp(log_probs) * (log_probs + jnp.log(VALUES))).sum((1, 2))
    return (estimator(key, logits, reconstruction) + divergence).mean()


@jax.jit(static_argnums=0)
def train_a_round(estimator, params, number):
    """100 steps of SGD; then their mean loss, and the variance of the encoder's gradient."""

    def step(params, index):
        images = IMAGES[STREAM.batch(index, BATCH, drop_last=True).indices]
        key = jax.random.fold_in(jax.random.key(1), index)
        loss, gradient = jax.value_and_grad(negative_elbo, 2)(estimator, key, params, images)
        return jax.tree.map(lambda value, slope: value - 0.2 * slope, params, gradient), loss

    def on_one_batch(key, params):
        return negative_elbo(estimator, key, params, IMAGES[:BATCH])

    params, losses = jax.lax.scan(step, params, 100 * number + jnp.arange(100))
    moments = estimators.gradient_moments(jax.random.key(2), on_one_batch, params, 64)
    return params, (losses.mean(), moments.variance["encoder"].sum())


path = sys.argv[1] if len(sys.argv) > 1 else "categorical_vae.png"
rounds = int(sys.argv[2]) if len(sys.argv) > 2 else 30
figure = Figure(figsize=(8, 3.2), layout="constrained")
panels = figure.subplots(1, 2)
for name, estimator in {"unordered_set": distinct, "leave_one_out": independent}.items():
    decoder = 0.1 * jax.random.normal(jax.random.key(0), (VARIABLES, VALUES, 64))
    params, history = {"encoder": jnp.zeros((64, VARIABLES * VALUES)), "decoder": decoder}, []
    for number in range(rounds):
        params, measures = train_a_round(estimator, params, number)
        history.append(measures)
    print(f"{name}: loss {history[-1][0]:.2f}, gradient variance {history[-1][1]:.2g}")
    for axes, line in zip(panels, zip(*history, strict=True), strict=True):
        axes.plot(range(100, 100 * rounds + 1, 100), line, label=name)
panels[0].set(xlabel="Step", ylabel="Negative ELBO")
panels[1].set(xlabel="Step", ylabel="Variance of the encoder's gradient", yscale="log")
panels[0].legend()
figure.savefig(path, dpi=100)
