"""Discrete sampling that is exact, fast and a pure function of a key."""

from jaxsample import estimators, streams
from jaxsample._src.checks.enforce import checks
from jaxsample._src.markov.chain import MarkovChain
from jaxsample._src.markov.transition import transition
from jaxsample._src.sampling.alias_table import AliasTable
from jaxsample._src.sampling.categorical import categorical
from jaxsample._src.sampling.choice import choice
from jaxsample._src.sampling.gather_segments import gather_segments
from jaxsample._src.sampling.permutation import permutation, permuted
from jaxsample._src.sampling.resample import resample
from jaxsample._src.sampling.segments import Segments, sample_segments
from jaxsample._src.sampling.subsets import (
    Beam,
    Draws,
    Subset,
    whole_support,
    with_replacement,
    without_replacement,
)
from jaxsample._src.sampling.sum_tree import SumTree
from jaxsample._src.token_decoding.beam_search import (
    ancestral_sampling,
    beam_search,
    stochastic_beam_search,
)
from jaxsample._src.token_decoding.joint_without_replacement import joint_without_replacement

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
