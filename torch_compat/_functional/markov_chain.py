"""`jaxsample.MarkovChain` on tensors. JAX draws; torch differentiates."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

import jaxsample as js
from jaxsample._interop import (
    in_range,
    read_empty_rows,
    read_indices,
    read_state_action,
    require_matrix_shape,
)
from torch_compat._bridge.dlpack import as_tensor, call_jax, draw_key, to_host
from torch_compat._bridge.errors import as_sampling_errors
from torch_compat._functional import step_log_probs
from torch_compat._functional.log_probs import as_floats, is_differentiated
from torch_compat._functional.step_log_probs import Formula
from torch_compat._functional.transition import as_dense_matrix

Build = Callable[[Any], js.MarkovChain]


class MarkovChain:
    """A transition matrix, prepared for O(1) steps: see `jaxsample.MarkovChain`.

    Make one with `from_matrix`, `from_logits` or `from_sparse`. It keeps the values that the
    matrix had then, so to learn a matrix, make the chain again after each update. Methods take a
    `generator` in place of a key, and their results lie on the matrix's device. Bad values raise
    `SamplingError`.

    Attributes:
        shape: The shape of the matrix.

    Examples:
        >>> chain = tc.MarkovChain.from_matrix(torch.tensor([[0, 1, 0], [0, 0, 1], [1, 0, 0]]))
        >>> chain.simulate(0, num_steps=4)
        tensor([1, 2, 0, 1])
    """

    def __init__(
        self, shape: tuple[int, ...], build: Build, values: Tensor, formula: Formula | None
    ) -> None:
        self.shape, self._build, self._device = shape, build, values.device
        self._chain: js.MarkovChain | None = None
        self._formula = formula if is_differentiated(values) else None
        # Unlike `clone`, this copy makes `backward` raise if the matrix has changed meanwhile.
        self._values = as_floats(values).clamp(min=-torch.inf) if self._formula else values

    @classmethod
    def from_matrix(cls, matrix: Any, *, empty_rows: str = "raise") -> "MarkovChain":
        """Prepare a dense `[N, M]` or `[N, A, M]` matrix of weights."""
        return cls._from_dense(as_dense_matrix(matrix), empty_rows, is_log=False)

    @classmethod
    def from_logits(cls, logits: Any, *, empty_rows: str = "raise") -> "MarkovChain":
        """As `from_matrix`, from unnormalised log-probabilities. `-inf` rules out a step."""
        return cls._from_dense(as_dense_matrix(logits), empty_rows, is_log=True)

    @classmethod
    def _from_dense(cls, matrix: Tensor, empty_rows: str, is_log: bool) -> "MarkovChain":
        shape = tuple(matrix.shape)
        with as_sampling_errors():
            require_matrix_shape(shape)
            read_empty_rows(empty_rows, shape)
        build = js.MarkovChain.from_logits if is_log else js.MarkovChain.from_matrix
        formula = step_log_probs.from_logits if is_log else step_log_probs.from_weights
        chain = cls(shape, functools.partial(build, empty_rows=empty_rows), matrix, formula)
        # A matrix that is being fitted may never be drawn from. Any other is checked by its build.
        if not (chain._formula and _is_plainly_sound(matrix.detach(), is_log)):
            chain._prepared()
        return chain

    @classmethod
    def from_sparse(cls, matrix: Any, *, empty_rows: str = "raise") -> "MarkovChain":
        """Prepare a sparse tensor of any layout, or a SciPy sparse matrix."""
        if isinstance(matrix, Tensor):
            entries = matrix.to_sparse_coo().coalesce()
            if entries.dense_dim():
                raise TypeError("a hybrid sparse tensor is not supported: make all its axes sparse")
            places, values, shape = entries.indices(), entries.values(), tuple(entries.shape)
            formula = functools.partial(step_log_probs.from_entries, places, shape)

            def build(values: Any) -> js.MarkovChain:
                listed = _Entries(to_host(places), np.asarray(values), shape)
                return js.MarkovChain.from_sparse(listed, empty_rows=empty_rows)

            chain = cls(shape, build, values, formula)
        else:
            prepare = functools.partial(js.MarkovChain.from_sparse, matrix, empty_rows=empty_rows)
            chain = cls(np.shape(matrix), lambda _: prepare(), torch.empty(0), None)
        chain._prepared()
        return chain

    def _prepared(self) -> js.MarkovChain:
        def keep(values: Any) -> None:  # the chain stays in JAX, so it is not returned as tensors
            self._chain = jax.block_until_ready(self._build(values))

        if self._chain is None:
            with as_sampling_errors():
                call_jax(keep, self._values)
            del self._build
            self._values = self._values if self._formula else torch.empty(0)
        assert self._chain is not None
        return self._chain

    def step(
        self,
        states: Any,
        actions: Any = None,
        *,
        where: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw each state's successor. Where `where` is False, a chain keeps its state."""
        chain = self._prepared()

        def step(key: Any, states: Any, actions: Any, where: Any) -> Any:
            return chain.step(key, states, actions, where=where)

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
        chain = self._prepared()

        def simulate(key: Any, states: Any, actions: Any) -> Any:
            return chain.simulate(key, states, num_steps, actions)

        return self._call(simulate, draw_key(generator), states, actions)

    def hitting_times(
        self, states: Any, targets: Any, max_steps: int, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """The steps until each chain first is in a target, or `max_steps + 1` if it is not."""
        targets = sorted(targets) if isinstance(targets, set | frozenset) else targets
        run = functools.partial(self._prepared().hitting_times, max_steps=max_steps)
        return self._call(run, draw_key(generator), states, targets)

    def log_prob(self, states: Any, successors: Any, actions: Any = None) -> Tensor:
        """The log-probability of each step, differentiable in the matrix or the logits.

        The arguments broadcast. An impossible step gives `-inf`, and an index out of range NaN.
        """
        if self._formula is None:
            return self._call(self._prepared().log_prob, states, successors, actions)
        given = (x if x is None else to_host(as_tensor(x)) for x in (states, actions))
        origin = read_state_action(self.shape[:-1], *given)
        rows, inside = origin.row(self.shape[:-1])
        successors = read_indices(to_host(as_tensor(successors)), "successors")
        inside = inside & in_range(successors, self.shape[-1])
        steps = (np.where(inside, part, 0) for part in (rows, origin.states, successors))
        found = self._formula(self._values, *(as_tensor(x).to(self._device).long() for x in steps))
        return torch.where(as_tensor(inside).to(self._device), found, torch.nan)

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


def _is_plainly_sound(matrix: Tensor, is_log: bool) -> bool:
    peaks = matrix.amax(-1)
    return bool(peaks.isfinite().all() and (is_log or (peaks.min() > 0 and matrix.min() >= 0)))
