"""Discrete sampling that is exact, fast and a pure function of a key."""

from jaxsample import streams
from jaxsample._alias import AliasTable
from jaxsample._categorical import categorical
from jaxsample._choice import choice
from jaxsample._markov import MarkovChain
from jaxsample._permutation import permutation, permuted
from jaxsample._transition import transition

__all__ = [
    "AliasTable",
    "MarkovChain",
    "categorical",
    "choice",
    "permutation",
    "permuted",
    "streams",
    "transition",
]
