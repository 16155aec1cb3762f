"""`jaxsample.MarkovChain` on tensors. JAX draws; torch differentiates."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

import jaxsample as js
from torch_compat._bridge.dlpack import as_tensor, call_jax, draw_key, to_host
from torch_compat._bridge.errors import as_sampling_errors
from torch_compat._functional.log_probs import as_floats, log_shares
from torch_compat._functional.transition import as_dense_matrix

Formula = Callable[[Tensor, Tensor], Tensor]
"""From flat rows and successors to log-probabilities, which are -inf in an empty row."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MarkovChain:
    """A transition matrix, prepared for O(1) steps: see `jaxsample.MarkovChain`.

    Make one with `from_matrix`, `from_logits` or `from_sparse`. It keeps the values that the
    matrix had then. Methods take a `generator` in place of a key, and their results lie on the
    matrix's device. Bad values raise `SamplingError`.

    Examples:
        >>> chain = tc.MarkovChain.from_matrix(torch.tensor([[0, 1, 0], [0, 0, 1], [1, 0, 0]]))
        >>> chain.simulate(0, num_steps=4)
        tensor([1, 2, 0, 1])
    """

    _chain: js.MarkovChain
    _device: torch.device
    _formula: Formula | None  # for a matrix that requires gradients

    @classmethod
    def from_matrix(cls, matrix: Any, *, empty_rows: str = "raise") -> "MarkovChain":
        """Prepare a dense `[N, M]` or `[N, A, M]` matrix of weights."""
        build = functools.partial(js.MarkovChain.from_matrix, empty_rows=empty_rows)
        return cls._prepare(build, as_dense_matrix(matrix), _from_weights)

    @classmethod
    def from_logits(cls, logits: Any, *, empty_rows: str = "raise") -> "MarkovChain":
        """As `from_matrix`, from unnormalised log-probabilities. `-inf` rules out a step."""
        build = functools.partial(js.MarkovChain.from_logits, empty_rows=empty_rows)
        return cls._prepare(build, as_dense_matrix(logits), _from_logits)

    @classmethod
    def from_sparse(cls, matrix: Any, *, empty_rows: str = "raise") -> "MarkovChain":
        """Prepare a sparse tensor of any layout, or a SciPy sparse matrix."""
        if not isinstance(matrix, Tensor):
            return cls._prepare(
                lambda _: js.MarkovChain.from_sparse(matrix, empty_rows=empty_rows), torch.empty(0)
            )
        entries = matrix.to_sparse_coo().coalesce()
        if entries.dense_dim():
            raise TypeError("a hybrid sparse tensor is not supported: make all its axes sparse")
        places, shape = entries.indices(), tuple(map(int, entries.shape))

        def build(values: Any) -> js.MarkovChain:
            listed = _Entries(to_host(places), np.asarray(values), shape)
            return js.MarkovChain.from_sparse(listed, empty_rows=empty_rows)

        return cls._prepare(
            build, entries.values(), functools.partial(_from_entries, places, shape)
        )

    @classmethod
    def _prepare(
        cls, build: Callable[[Any], js.MarkovChain], values: Tensor, formula: Any = None
    ) -> "MarkovChain":
        built = []  # the chain stays in JAX, so it is not returned through the bridge
        with as_sampling_errors():
            call_jax(lambda x: built.append(jax.block_until_ready(build(x))), values)
        if not values.requires_grad:
            return cls(built[0], values.device, None)
        return cls(built[0], values.device, functools.partial(formula, as_floats(values).clone()))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix."""
        return self._chain.shape

    def step(
        self,
        states: Any,
        actions: Any = None,
        *,
        where: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw each state's successor. Where `where` is False, a chain keeps its state."""

        def step(key: Any, states: Any, actions: Any, where: Any) -> Any:
            return self._chain.step(key, states, actions, where=where)

        return self._call(step, draw_key(generator), states, actions, where)

    def simulate(
        self,
        states: Any,
        num_steps: int,
        actions: Any = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Run a chain from each of `states`, and return `[num_steps, *states.shape]`."""

        def simulate(key: Any, states: Any, actions: Any) -> Any:
            return self._chain.simulate(key, states, num_steps, actions)

        return self._call(simulate, draw_key(generator), states, actions)

    def hitting_times(
        self, states: Any, targets: Any, max_steps: int, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """The steps until each chain first is in a target, or `max_steps + 1` if it is not."""
        run = functools.partial(self._chain.hitting_times, max_steps=max_steps)
        return self._call(run, draw_key(generator), states, targets)

    def log_prob(self, states: Any, successors: Any, actions: Any = None) -> Tensor:
        """The log-probability of each step, differentiable in the matrix or the logits.

        The arguments broadcast. An impossible step gives `-inf`, and an index out of range NaN.
        """
        found = self._call(self._chain.log_prob, states, successors, actions)
        if self._formula is None:
            return found
        is_possible = found.isfinite()
        states, successors, actions = (
            torch.where(is_possible, as_tensor(0 if x is None else x).to(self._device).long(), 0)
            for x in (states, successors, actions)
        )
        log_probs = self._formula(states * math.prod(self.shape[1:-1]) + actions, successors)
        return torch.where(is_possible & log_probs.isfinite(), log_probs, found)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Tensor:
        tensors = (x if x is None else as_tensor(x).to(self._device) for x in arguments)
        with as_sampling_errors():
            return call_jax(method, *tensors)

    def __getstate__(self) -> dict[str, Any]:
        """With NumPy's arrays, so that unpickling starts no backend."""
        return vars(self) | {"_chain": jax.device_get(self._chain)}


@dataclasses.dataclass
class _Entries:
    """As much of a SciPy COO matrix as `from_sparse` reads, so that SciPy is not needed."""

    coords: np.ndarray
    data: np.ndarray
    shape: tuple[int, ...]

    @property
    def nnz(self) -> int:
        return len(self.data)

    def tocoo(self) -> "_Entries":
        return self


def _from_weights(weights: Tensor, rows: Tensor, successors: Tensor) -> Tensor:
    weights = weights.flatten(0, -2)
    is_empty = ~weights.any(-1, keepdim=True)
    found = log_shares(torch.where(is_empty, 1, weights), lambda x: x[rows, successors])
    return torch.where(is_empty[rows, 0], -torch.inf, found)


def _from_logits(logits: Tensor, rows: Tensor, successors: Tensor) -> Tensor:
    logits = logits.flatten(0, -2)
    is_empty = (logits == -torch.inf).all(-1, keepdim=True)
    found = torch.where(is_empty, 0, logits).log_softmax(-1)[rows, successors]
    return torch.where(is_empty[rows, 0], -torch.inf, found)


def _from_entries(
    places: Tensor, shape: tuple[int, ...], weights: Tensor, rows: Tensor, successors: Tensor
) -> Tensor:
    """`places` are those of a coalesced tensor, and so are sorted."""
    owners = places[0] if len(shape) == 2 else places[0] * shape[1] + places[1]
    wide = weights.double()
    totals = wide.new_zeros(math.prod(shape[:-1])).index_add(0, owners, wide)[rows]
    found = torch.searchsorted(owners * shape[-1] + places[-1], rows * shape[-1] + successors)
    chosen = wide[found.clamp(max=len(wide) - 1)]
    is_possible = (totals > 0) & (chosen > 0)
    shares = torch.where(is_possible, chosen, 1) / torch.where(is_possible, totals, 1)
    return torch.where(is_possible, shares.log(), -torch.inf).to(weights.dtype)
