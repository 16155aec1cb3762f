"""`jaxsample.MarkovChain` for tensors.

JAX makes the draws. When the matrix needs gradients, torch computes the log-probabilities, so that
autograd can differentiate them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

import jaxsample as js
from jaxsample._interop import (
    AnyArray,
    ArrayInput,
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
from torch_compat._functional.padded_calls import step_padded
from torch_compat._functional.step_log_probs import Formula
from torch_compat._functional.transition import as_dense_matrix

Build = Callable[[AnyArray], js.MarkovChain]
"""Builds the JAX chain from the values of a dense matrix, or the stored values of a sparse one."""


class MarkovChain:
    """A transition matrix, prepared for O(1) steps: see `jaxsample.MarkovChain`.

    Make one with `from_matrix`, `from_logits` or `from_sparse`. The chain does not follow later
    changes to the matrix, so to learn a matrix, make the chain again after each update. Methods
    take a `generator` in place of a key, and their results are on the matrix's device. Bad values
    raise `SamplingError`.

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
        # The formula is kept only if `log_prob` must be differentiable. Otherwise JAX computes it.
        self._formula = formula if is_differentiated(values) else None
        # This `clamp` only copies. Unlike `clone`, it saves its input for `backward`, which then
        # raises if the matrix has been changed in place.
        self._values = as_floats(values).clamp(min=-torch.inf) if self._formula else values

    @classmethod
    def from_matrix(cls, matrix: ArrayInput, *, empty_rows: str = "raise") -> "MarkovChain":
        """Prepare a dense `[N, M]` or `[N, A, M]` matrix of weights."""
        return cls._from_dense(as_dense_matrix(matrix), empty_rows, is_log=False)

    @classmethod
    def from_logits(cls, logits: ArrayInput, *, empty_rows: str = "raise") -> "MarkovChain":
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
        # A matrix that is being fitted may never be drawn from, so its build waits for the first
        # draw if a quick test shows it to be valid. Any other is built here, which also checks it.
        if not (chain._formula and _is_valid_without_empty_rows(matrix.detach(), is_log)):
            chain._jax_chain()
        return chain

    @classmethod
    def from_sparse(cls, matrix: Any, *, empty_rows: str = "raise") -> "MarkovChain":
        """Prepare a sparse tensor of any layout, or a SciPy sparse matrix."""
        if isinstance(matrix, Tensor):
            entries = matrix.to_sparse_coo().coalesce()
            if entries.dense_dim():
                raise TypeError("a hybrid sparse tensor is not supported: make all its axes sparse")
            coords, values, shape = entries.indices(), entries.values(), tuple(entries.shape)
            formula = functools.partial(step_log_probs.from_entries, coords, shape)

            def build(values: AnyArray) -> js.MarkovChain:
                coo = _CooMatrix(to_host(coords), np.asarray(values), shape)
                return js.MarkovChain.from_sparse(coo, empty_rows=empty_rows)

            chain = cls(shape, build, values, formula)
        else:
            prepare = functools.partial(js.MarkovChain.from_sparse, matrix, empty_rows=empty_rows)
            chain = cls(np.shape(matrix), lambda _: prepare(), torch.empty(0), formula=None)
        chain._jax_chain()
        return chain

    def _jax_chain(self) -> js.MarkovChain:
        """The `jaxsample.MarkovChain` that makes the draws, which is built on first use."""

        def build_and_store(values: AnyArray) -> None:
            # `call_jax` would convert a returned chain's arrays to tensors.
            self._chain = jax.block_until_ready(self._build(values))

        if self._chain is None:
            with as_sampling_errors():
                call_jax(build_and_store, self._values)
            del self._build
            self._values = self._values if self._formula else torch.empty(0)
        assert self._chain is not None
        return self._chain

    def step(
        self,
        states: ArrayInput,
        actions: ArrayInput | None = None,
        *,
        where: ArrayInput | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw each state's successor. Where `where` is False, a chain keeps its state."""
        chain = self._jax_chain()

        def step(
            key: Array, states: AnyArray, actions: AnyArray | None, where: AnyArray | None
        ) -> Array:
            return chain.step(key, states, actions, where=where)

        per_chain = (x if x is None else as_tensor(x) for x in (actions, where))
        call = functools.partial(self._call_in_jax, step, draw_key(generator, self._device))
        return step_padded(call, as_tensor(states), *per_chain)

    def simulate(
        self,
        states: ArrayInput,
        num_steps: int,
        actions: ArrayInput | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Run a chain from each of `states`, and return `[num_steps, *states.shape]`."""
        chain = self._jax_chain()

        def simulate(key: Array, states: AnyArray, actions: AnyArray | None) -> Array:
            return chain.simulate(key, states, num_steps, actions)

        return self._call_in_jax(simulate, draw_key(generator, self._device), states, actions)

    def hitting_times(
        self,
        states: ArrayInput,
        targets: ArrayInput | set[Any] | frozenset[Any],
        max_steps: int,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The number of steps that a chain from each of `states` takes to first reach a target.

        `targets` is one state, a vector or set of them, or a boolean for each state. A chain that
        has not arrived after `max_steps` steps gives `max_steps + 1`.
        """
        targets = sorted(targets) if isinstance(targets, set | frozenset) else targets
        hitting_times = functools.partial(self._jax_chain().hitting_times, max_steps=max_steps)
        return self._call_in_jax(hitting_times, draw_key(generator, self._device), states, targets)

    def log_prob(
        self, states: ArrayInput, successors: ArrayInput, actions: ArrayInput | None = None
    ) -> Tensor:
        """The log-probability of each step, differentiable in the matrix or the logits.

        The arguments broadcast. An impossible step gives `-inf`, and an index out of range NaN.
        """
        if self._formula is None:
            return self._call_in_jax(self._jax_chain().log_prob, states, successors, actions)
        on_host = (x if x is None else to_host(as_tensor(x)) for x in (states, actions))
        state_action = read_state_action(self.shape[:-1], *on_host)
        rows, is_in_range = state_action.row(self.shape[:-1])
        successors = read_indices(to_host(as_tensor(successors)), "successors")
        is_in_range = is_in_range & in_range(successors, self.shape[-1])
        # The formula needs indices in range, so the others become 0 here and NaN in the result.
        steps = (np.where(is_in_range, part, 0) for part in (rows, state_action.states, successors))
        log_probs = self._formula(
            self._values, *(as_tensor(x).to(self._device).long() for x in steps)
        )
        return torch.where(as_tensor(is_in_range).to(self._device), log_probs, torch.nan)

    def _call_in_jax(self, method: Callable[..., Array], *arguments: ArrayInput | None) -> Tensor:
        """Call a method of the JAX chain, with its arguments moved to the matrix's device."""
        tensors = (x if x is None else as_tensor(x).to(self._device) for x in arguments)
        with as_sampling_errors():
            return call_jax(method, *tensors)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the JAX chain as NumPy arrays, so that unpickling starts no JAX backend."""
        return vars(self) | {"_chain": jax.device_get(self._chain)}


@dataclasses.dataclass
class _CooMatrix:
    """The part of SciPy's COO interface that `jaxsample.MarkovChain.from_sparse` reads.

    It lets a sparse tensor be passed there without depending on SciPy.
    """

    coords: np.ndarray
    data: np.ndarray
    shape: tuple[int, ...]

    @property
    def nnz(self) -> int:
        return len(self.data)

    def tocoo(self) -> "_CooMatrix":
        return self


def _is_valid_without_empty_rows(matrix: Tensor, is_log: bool) -> bool:
    """Whether the matrix has no bad value and every row can be drawn from."""
    row_max = matrix.amax(-1)
    return bool(row_max.isfinite().all() and (is_log or (row_max.min() > 0 and matrix.min() >= 0)))
