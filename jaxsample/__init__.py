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
from jaxsample._checks import checks
from jaxsample._choice import choice
from jaxsample._markov import MarkovChain
from jaxsample._permutation import permutation, permuted
from jaxsample._resample import resample
from jaxsample._segments import Segments, gather_segments, sample_segments
from jaxsample._subsets import (
    Beam,
    Draws,
    Subset,
    whole_support,
    with_replacement,
    without_replacement,
)
from jaxsample._sum_tree import SumTree
from jaxsample._transition import transition

__all__ = [
    "AliasTable",
    "Beam",
    "Draws",
    "MarkovChain",
    "Segments",
    "Subset",
    "SumTree",
    "ancestral_sampling",
    "beam_search",
    "categorical",
    "checks",
    "choice",
    "estimators",
    "gather_segments",
    "joint_without_replacement",
    "permutation",
    "permuted",
    "resample",
    "sample_segments",
    "stochastic_beam_search",
    "streams",
    "transition",
    "whole_support",
    "with_replacement",
    "without_replacement",
]
