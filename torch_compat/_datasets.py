"""Subsets and concatenations of datasets that accept `Item`s and whole batches of indices.

A key is what a sampler yields: an index, a batch of indices, or an `Item` that holds either.
torch's `Subset` and `ConcatDataset` do not handle all of those. The classes here translate the
indices in a key and keep the rest of it. They also do so for any torch `Subset` or `ConcatDataset`
that is nested inside them.
"""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree, data

from torch_compat._bridge.dlpack import as_batch
from torch_compat._iteration.batching import Item
from torch_compat._iteration.gather import take_rows


class Subset(data.Subset):
    """torch's `Subset`, which also accepts `Item`s and tensor batches as keys."""

    def __getitem__(self, key: Any) -> Any:
        return _fetch(self.dataset, _key_in_parent(self, key))

    def __getitems__(self, keys: list[Any]) -> list[Any]:
        if type(self).__getitem__ is not Subset.__getitem__:  # a subclass has overridden it
            return [self[key] for key in keys]
        return _fetch_each(self.dataset, [_key_in_parent(self, key) for key in keys])


class ConcatDataset(data.ConcatDataset):
    """torch's `ConcatDataset`, which also accepts `Item`s and tensor batches as keys.

    A tensor batch is read with one call to each dataset, and the rows return in the batch's order.
    """

    def __getitem__(self, key: Any) -> Any:
        return _fetch_from_concat(self, key)


def random_split(
    dataset: Any, lengths: Sequence[float], generator: torch.Generator | None = None
) -> list[Subset]:
    """The splits that torch's `random_split` makes, as `torch_compat.Subset`s."""
    splits = data.random_split(dataset, lengths, generator or torch.default_generator)
    return [Subset(dataset, split.indices) for split in splits]


def _fetch(dataset: Any, key: Any) -> Any:
    """`dataset[key]`, with this module's lookup in place of torch's `Subset` or `ConcatDataset`.

    Their subclasses are indexed as usual, since they may override the lookup.
    """
    if type(dataset) is data.Subset:
        return _fetch(dataset.dataset, _key_in_parent(dataset, key))
    return _fetch_from_concat(dataset, key) if type(dataset) is data.ConcatDataset else dataset[key]


def _fetch_each(dataset: Any, keys: list[Any]) -> list[Any]:
    """The value for each key, read with one call if the dataset has `__getitems__`."""
    if type(dataset) is data.Subset:
        return _fetch_each(dataset.dataset, [_key_in_parent(dataset, key) for key in keys])
    if callable(getattr(dataset, "__getitems__", None)):
        return dataset.__getitems__(keys)
    return [_fetch(dataset, key) for key in keys]


def _key_in_parent(subset: data.Subset, key: Any) -> Any:
    """Translate a key of `subset` into a key of the same kind for `subset.dataset`."""
    if isinstance(key, Item):
        return key._replace(index=_key_in_parent(subset, key.index))
    if isinstance(key, list):
        return [subset.indices[index] for index in key]
    if not _is_batch(key):
        return subset.indices[key]
    if isinstance(subset.indices, torch.Tensor):
        return as_batch(subset.indices[key])
    return as_batch(
        torch.tensor([subset.indices[index] for index in key.tolist()], dtype=torch.int64)
    )


def _fetch_from_concat(concat: data.ConcatDataset, key: Any) -> Any:
    """`concat[key]`. A batch is split by source dataset, and the results are joined again."""
    index = key.index if isinstance(key, Item) else key
    ends = concat.cumulative_sizes
    if not _is_batch(index):
        index = range(ends[-1])[index]  # checks it, and counts a negative one from the end
        source = bisect.bisect_right(ends, index)
        local_index = index - (ends[source - 1] if source else 0)
        return _fetch(
            concat.datasets[source],
            key._replace(index=local_index) if isinstance(key, Item) else local_index,
        )
    indices, starts = torch.as_tensor(index), [0, *ends]
    if ((indices < 0) | (indices >= starts[-1])).any():
        raise IndexError(f"a batch's indices must be between 0 and {starts[-1] - 1}")
    sources = torch.bucketize(indices, torch.tensor(starts), right=True) - 1
    used_sources, sizes = sources.unique(return_counts=True)
    parts = []
    for source in used_sources.tolist():
        in_source = sources == source
        part: Any = as_batch(indices[in_source] - starts[source])
        if isinstance(key, Item):
            part = Item(part, key.settings, None if key.seed is None else key.seed[in_source])
        parts.append(_fetch(concat.datasets[source], part))
    # The parts are grouped by source. The inverse of that stable sort restores the batch's order.
    rows = sources.argsort(stable=True).argsort().numpy()
    return _pytree.tree_map(
        lambda *pieces: _join_column(pieces, sizes.tolist(), rows),
        *parts,
        is_leaf=lambda node: type(node) is list,  # a list is one column, with a row for each index
    )


def _join_column(pieces: tuple[Any, ...], sizes: list[int], rows: np.ndarray) -> Any:
    """Join the pieces that the datasets returned for one column (one pytree leaf) of a batch.

    `sizes` says how many indices each dataset was given. `rows` gives, for each index of the batch,
    its row in the concatenated pieces.
    """
    if not all(isinstance(piece, list) or np.ndim(piece) for piece in pieces):
        if any(piece != pieces[0] for piece in pieces):
            raise ValueError("the datasets give different values for a batch as a whole")
        return pieces[0]  # one value for the whole batch, such as a setting
    if list(map(len, pieces)) != sizes or all(map(_may_hold_columns, pieces)):
        raise ValueError(
            "to be joined, a batch must be a tensor, array or list with a row for each index, "
            "or a tuple or dict of those"
        )
    return take_rows(pieces, rows)


def _may_hold_columns(part: Any) -> bool:
    """Whether a list could hold columns rather than rows, because it is square.

    For a batch of two, `[inputs, labels]` cannot be told from a list of two rows.
    """
    is_list = isinstance(part, list) and len(part) > 1
    return is_list and all(getattr(x, "shape", ())[:1] == (len(part),) for x in part)


def _is_batch(key: Any) -> bool:
    return isinstance(key, list) or (isinstance(key, torch.Tensor) and key.ndim == 1)
