"""A training loop wholly inside `lax.scan`, on digits of which five classes are rare."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import jaxsample as js

images, labels = load_digits(return_X_y=True)
images = jnp.asarray(images / 16)
test = np.arange(1200, len(labels))
train = np.concatenate(
    [np.flatnonzero(labels[:1200] == digit)[: 120 if digit < 5 else 4] for digit in range(10)]
)


@jax.jit
def fit(stream, images, labels):
    def loss(weights, batch):
        log_probs = jax.nn.log_softmax(images[batch.indices] @ weights)
        chosen = jnp.take_along_axis(log_probs, labels[batch.indices, None], -1)[:, 0]
        return -chosen.mean(where=batch.mask)

    def step(weights, index):
        return weights - 0.2 * jax.grad(loss)(weights, stream.batch(index, 32)), None

    return jax.lax.scan(step, jnp.zeros((64, 10)), jnp.arange(400))[0]


for name, stream in {
    "shuffled": js.streams.Shuffled(0, len(train)),
    "balanced": js.streams.Balanced(0, labels[train]),
}.items():
    predictions = (images[test] @ fit(stream, images[train], labels[train])).argmax(-1)
    print(f"{name}: accuracy {(predictions == labels[test]).mean():.2f}")
