"""Discrete sampling that is exact, fast and a pure function of a key."""

from jaxsample import estimators, streams
from jaxsample._alias import AliasTable
from jaxsample._beam import (
    ancestral_sampling,
    beam_search,
    joint_without_replacement,
    stochastic_beam_search,
)
from jaxsample._categorical import categorical
from jaxsample._choice import choice
from jaxsample._markov import MarkovChain
from jaxsample._permutation import permutation, permuted
from jaxsample._subsets import (
    Beam,
    Draws,
    Subset,
    whole_support,
    with_replacement,
    without_replacement,
)
from jaxsample._transition import transition

__all__ = [
    "AliasTable",
    "Beam",
    "Draws",
    "MarkovChain",
    "Subset",
    "ancestral_sampling",
    "beam_search",
    "categorical",
    "choice",
    "estimators",
    "joint_without_replacement",
    "permutation",
    "permuted",
    "stochastic_beam_search",
    "streams",
    "transition",
    "whole_support",
    "with_replacement",
    "without_replacement",
]
