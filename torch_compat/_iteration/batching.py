"""Cutting a sampler's items into batches, and attaching settings and seeds to them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxsample._interop import Setting, read_settings
from jaxsample.streams import OneOf
from torch_compat._bridge.dlpack import to_batches
from torch_compat._iteration.reader import Reader

ToPython = Callable[[np.ndarray], list[Any]]
"""Turns an array of items into the Python objects that a sampler yields: `Order.as_python`."""

_NOT_AN_INDEX = (
    "an Item is not an index: a dataset reads item.index. To pass it through subsets and "
    "concatenations, use torch_compat's Subset, ConcatDataset and random_split"
)


class Item(NamedTuple):
    """What the dataset gets in place of an index, when settings or seeds were asked for.

    Attributes:
        index: The index; for tensor batches, the tensor of them.
        settings: The batch's value of each setting, by name.
        seed: The item's own seed below 2**63, or the tensor of them; None unless asked for.
    """

    index: Any
    settings: dict[str, Any]
    seed: Any

    def __index__(self) -> NoReturn:
        raise TypeError(_NOT_AN_INDEX)

    def __lt__(self, other: Any) -> bool:
        if isinstance(other, int):  # torch's ConcatDataset begins by testing `index < 0`.
            raise TypeError(_NOT_AN_INDEX)
        return tuple.__lt__(self, other)


@dataclasses.dataclass(frozen=True)
class Batching:
    """How a pass groups its items. The fields are the arguments of `Sampler.batched`."""

    size: int
    drop_last: bool
    tensors: bool
    settings: Mapping[str, Setting]
    settings_every: int
    item_seeds: bool

    def count(self, items: int) -> int:
        """Return the number of batches that this many items make."""
        return items // self.size if self.drop_last else -(-items // self.size)

    def as_lists(self) -> "Batching":
        """Return a copy that makes lists in place of tensors.

        Accelerate needs this, as it pads a short batch by adding lists. The dataset still works,
        because a list indexes a tensor just as well.
        """
        if self.tensors and (self.settings or self.item_seeds):
            raise TypeError("Accelerate cannot deal out tensor batches with settings or seeds")
        return dataclasses.replace(self, tensors=False)

    def make_batches(
        self, items: np.ndarray, to_python: ToPython, reader: Reader, first: int, step: int
    ) -> list[Any]:
        """Cut `items` into batches, with settings and seeds if those were asked for.

        Args:
            items: Consecutive items of one rank.
            to_python: Turns items that are rows, such as segments, into Python objects.
            reader: The pass's reader, which computes the settings and seeds.
            first: The position of the first item, which decides the seeds.
            step: The number of the first batch, which decides the settings on all ranks alike.
        """
        batches = self._split(items, to_python)
        if not (self.settings or self.item_seeds):
            return batches
        settings = self._draw_settings(reader, step, len(batches))
        seeds = self._split(reader.seeds(first, len(items)), to_python) if self.item_seeds else None
        if self.tensors:
            return list(map(Item, batches, settings, seeds or [None] * len(batches)))
        return [
            [Item(index, dict(values), seeds and seeds[number][i]) for i, index in enumerate(batch)]
            for number, (batch, values) in enumerate(zip(batches, settings, strict=True))
        ]

    def _split(self, items: np.ndarray, to_python: ToPython) -> list[Any]:
        if self.tensors:
            if items.dtype == object:
                raise TypeError("only integer indices make a tensor")
            return to_batches(items, self.size)
        as_list: Any = np.ndarray.tolist if items.ndim == 1 else to_python
        return [
            as_list(items[start : start + self.size]) for start in range(0, len(items), self.size)
        ]

    def _draw_settings(self, reader: Reader, step: int, count: int) -> list[dict[str, Any]]:
        """Return the settings for each of `count` batches, from the batch numbered `step` on."""
        # Each draw of the settings serves `settings_every` batches in a row.
        draws = [(step + number) // self.settings_every for number in range(count)]
        drawn = reader.settings(read_settings(self.settings), draws[0], draws[-1] - draws[0] + 1)
        for name, kind in self.settings.items():
            if isinstance(kind, OneOf):  # The stream draws the number of an option.
                drawn[name] = [kind.options[number] for number in drawn[name]]
        return [{name: drawn[name][draw - draws[0]] for name in drawn} for draw in draws]
