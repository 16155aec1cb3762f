"""Subsets and concatenations that pass on `Item`s and whole batches of indices.

torch's own look each key up as one integer. These also see through any of torch's inside them.
"""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree, data

from torch_compat._bridge.dlpack import as_batch
from torch_compat._reading.batching import Item
from torch_compat._reading.gather import take_rows


class Subset(data.Subset):
    """torch's `Subset`, for samplers that yield `Item`s or tensor batches too."""

    def __getitem__(self, key: Any) -> Any:
        return _fetch(self.dataset, _through_subset(self, key))

    def __getitems__(self, keys: list[Any]) -> list[Any]:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[key] for key in keys]
        return _fetch_each(self.dataset, [_through_subset(self, key) for key in keys])


class ConcatDataset(data.ConcatDataset):
    """torch's `ConcatDataset`, for samplers that yield `Item`s or tensor batches too.

    A tensor batch is read from each dataset in one call, and the parts are joined in its order.
    """

    def __getitem__(self, key: Any) -> Any:
        return _fetch_joined(self, key)


def random_split(
    dataset: Any, lengths: Sequence[float], generator: torch.Generator | None = None
) -> list[Subset]:
    """The splits that torch's `random_split` makes, as `torch_compat.Subset`s."""
    splits = data.random_split(dataset, lengths, generator or torch.default_generator)
    return [Subset(dataset, split.indices) for split in splits]


def _fetch(dataset: Any, key: Any) -> Any:
    if type(dataset) is data.Subset:
        return _fetch(dataset.dataset, _through_subset(dataset, key))
    return _fetch_joined(dataset, key) if type(dataset) is data.ConcatDataset else dataset[key]


def _fetch_each(dataset: Any, keys: list[Any]) -> list[Any]:
    if type(dataset) is data.Subset:
        return _fetch_each(dataset.dataset, [_through_subset(dataset, key) for key in keys])
    if callable(getattr(dataset, "__getitems__", None)):
        return dataset.__getitems__(keys)
    return [_fetch(dataset, key) for key in keys]


def _through_subset(subset: data.Subset, key: Any) -> Any:
    if isinstance(key, Item):
        return key._replace(index=_through_subset(subset, key.index))
    if isinstance(key, list):
        return [subset.indices[place] for place in key]
    if not _is_batch(key):
        return subset.indices[key]
    if isinstance(subset.indices, torch.Tensor):
        return as_batch(subset.indices[key])
    return as_batch(
        torch.tensor([subset.indices[place] for place in key.tolist()], dtype=torch.int64)
    )


def _fetch_joined(joined: data.ConcatDataset, key: Any) -> Any:
    index, ends = key.index if isinstance(key, Item) else key, joined.cumulative_sizes
    if not _is_batch(index):
        index = range(ends[-1])[index]  # checks it, and counts a negative one from the end
        source = bisect.bisect_right(ends, index)
        inner = index - (ends[source - 1] if source else 0)
        return _fetch(
            joined.datasets[source], key._replace(index=inner) if isinstance(key, Item) else inner
        )
    indices, starts = torch.as_tensor(index), [0, *ends]
    if ((indices < 0) | (indices >= starts[-1])).any():
        raise IndexError(f"a batch's indices must be between 0 and {starts[-1] - 1}")
    sources = torch.bucketize(indices, torch.tensor(starts), right=True) - 1
    parts, (present, sizes) = [], sources.unique(return_counts=True)
    for source in present.tolist():
        is_own = sources == source
        part: Any = as_batch(indices[is_own] - starts[source])
        if isinstance(key, Item):
            part = Item(part, key.settings, None if key.seed is None else key.seed[is_own])
        parts.append(_fetch(joined.datasets[source], part))
    rows = sources.argsort(stable=True).argsort().numpy()
    return _pytree.tree_map(
        lambda *columns: _join(columns, sizes.tolist(), rows),
        *parts,
        is_leaf=lambda node: type(node) is list,
    )


def _join(columns: tuple[Any, ...], sizes: list[int], rows: np.ndarray) -> Any:
    """One column of a batch, from its part in each dataset."""
    if not all(isinstance(column, list) or np.ndim(column) for column in columns):
        if any(column != columns[0] for column in columns):
            raise ValueError("the datasets give different values for a batch as a whole")
        return columns[0]  # such as one of the batch's settings
    if list(map(len, columns)) != sizes or all(map(_may_hold_columns, columns)):
        raise ValueError(
            "to be joined, a batch must be a tensor, array or list with a row for each index, "
            "or a tuple or dict of those"
        )
    return take_rows(columns, rows)


def _may_hold_columns(part: Any) -> bool:
    """Whether a list is square, like `[inputs, labels]` for a batch of two."""
    is_list = isinstance(part, list) and len(part) > 1
    return is_list and all(getattr(x, "shape", ())[:1] == (len(part),) for x in part)


def _is_batch(key: Any) -> bool:
    return isinstance(key, list) or (isinstance(key, torch.Tensor) and key.ndim == 1)
