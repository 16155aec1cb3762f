"""A word-bigram Markov chain over Python's own documentation, from JAX into torch."""

import re
import time
from pydoc_data.topics import topics

import jax
import numpy as np
import torch
from torch.utils.data import DataLoader

import jaxsample as js
import torch_compat as tc

# Count which word follows which, among the 1,000 commonest. Rows need no normalising.
words, tokens, counts = np.unique(
    re.findall(r"[a-z]+", " ".join(topics.values()).lower()),
    return_inverse=True,
    return_counts=True,
)
common = np.argsort(-counts, stable=True)[:1000]
words, tokens = words[common], tokens[np.isin(tokens, common)]
tokens = np.argsort(common)[np.searchsorted(np.sort(common), tokens)]
bigrams = np.zeros((len(words), len(words)), np.float32)
np.add.at(bigrams, (tokens, np.roll(tokens, -1)), 1)

# The text is read as a loop, so the stationary distribution is the words' own frequencies.
stationary = bigrams.sum(1) / bigrams.sum()

# Feed a DataLoader from a weighted sampler: here, weights that favour rare words.
sampler = tc.WeightedRandomSampler(1 / stationary[tokens], num_samples=4096, seed=0)
batches = list(DataLoader(tokens, batch_size=256, sampler=sampler, num_workers=2))
print(f"{len(batches)} batches, starting with:", *words[batches[0][:8]])

# Simulate 10,000 chains for 200 steps, and compare where they end up.
path_key, step_key = jax.random.split(jax.random.key(0))
chain = js.MarkovChain.from_matrix(bigrams)
paths = np.asarray(chain.simulate(path_key, np.zeros(10_000, int), num_steps=200))
print("\nOne chain:", *words[paths[:14, 0]])
visits = np.bincount(paths[100:].ravel(), minlength=len(words)) / paths[100:].size
print(f"\n{'word':8}{'simulated':>10}{'stationary':>12}")
for word, simulated, exact in zip(words[:5], visits, stationary, strict=False):
    print(f"{word:8}{simulated:10.4f}{exact:12.4f}")
print(f"Total variation distance over all words: {abs(visits - stationary).sum() / 2:.3f}")


def milliseconds(call):
    call()  # JAX compiles on the first call
    start = time.perf_counter()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) * 1e3


# One step from each of 100,000 states, straight from the matrix.
matrix, states = torch.tensor(bigrams), torch.tensor(paths[-10:].ravel(), dtype=torch.int64)
jax_matrix, jax_states = tc.to_jax(matrix), tc.to_jax(states)
ours = milliseconds(lambda: js.transition(step_key, jax_matrix, jax_states))
theirs = milliseconds(lambda: torch.multinomial(matrix[states], 1))
print(f"\n{len(states):,} transitions: jaxsample {ours:.1f} ms, torch.multinomial {theirs:.0f} ms")
