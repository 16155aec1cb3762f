"""The random values that come with a batch's indices: its settings, and a seed for each item.

A setting is a value that is drawn once for a whole batch, such as the size to crop images to.
"""

import dataclasses
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.backend.indexing import MAX_ITEMS, take
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.arrays import read_data
from jaxsample._src.numerics.philox import Purpose, Seed, random_words
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.numerics.variates import fraction_as_float, scale_fraction


@dataclasses.dataclass(frozen=True)
class Integers:
    """An integer from `low` up to `high`. `inclusive` says whether `high` itself can be drawn."""

    low: int
    high: int
    inclusive: bool = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        for name in "low", "high":
            object.__setattr__(self, name, read_count(getattr(self, name), name, -MAX_ITEMS))
        if self.high + self.inclusive <= self.low:
            raise ValueError(
                f"{self} is empty. For a constant, pass "
                f"Integers({self.low}, {self.low}, inclusive=True)"
            )

    def draw(self, high: Array, low: Array) -> Array:
        """The setting's value for 64 random bits, which `high` and `low` hold as uint32."""
        offset = scale_fraction(high, low, self.high + self.inclusive - self.low)[0]
        return offset.astype(np.int32) + self.low


@dataclasses.dataclass(frozen=True)
class Reals:
    """A float32 from `low` up to, but not including, `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        for name in "low", "high":
            object.__setattr__(self, name, float(getattr(self, name)))
        if not (math.isfinite(self.high - self.low) and self._smallest <= self._largest):
            raise ValueError(f"{self} must be finite and hold a float32")

    @property
    def _smallest(self) -> np.float32:
        """The smallest float32 that is at least `low`."""
        nearest = np.float32(self.low)
        return nearest if float(nearest) >= self.low else np.nextafter(nearest, np.float32("inf"))

    @property
    def _largest(self) -> np.float32:
        """The largest float32 that is below `high`."""
        nearest = np.float32(self.high)
        return nearest if float(nearest) < self.high else np.nextafter(nearest, np.float32("-inf"))

    def draw(self, high: Array, low: Array) -> Array:
        """The setting's value for 64 random bits, which `high` and `low` hold as uint32."""
        fraction = fraction_as_float(high, low)
        value = (1 - fraction) * self.low + fraction * self.high
        return value.clip(self._smallest, self._largest)  # rounding could leave the interval


@dataclasses.dataclass(frozen=True, eq=False)
class OneOf:
    """One of `options`, all equally likely. JAX needs numbers, but torch takes any objects."""

    options: Sequence[Any]

    def __post_init__(self) -> None:
        if isinstance(self.options, set | frozenset):
            raise TypeError("options must be in an order, and a set's differs between processes")
        object.__setattr__(self, "options", tuple(self.options))
        if not self.options:
            raise ValueError("OneOf needs at least one option")


Setting = Integers | Reals | OneOf
Settings = tuple[tuple[str, Integers | Reals], ...]
"""Named settings in a hashable form, so that they can be a static argument."""


def read_settings(settings: Mapping[str, Setting]) -> Settings:
    """Check the settings and make them hashable. A `OneOf` becomes a draw of an option's index."""
    for name, setting in settings.items():
        if not (isinstance(name, str) and isinstance(setting, Setting)):
            raise TypeError(f"settings must map names to Integers, Reals or OneOf, got {name!r}")
    return tuple(
        (
            name,
            Integers(0, len(setting.options), inclusive=False)
            if isinstance(setting, OneOf)
            else setting,
        )
        for name, setting in settings.items()
    )


def draw_settings(seed: Seed, settings: Settings, step: Wide) -> dict[str, Array]:
    """The value of each setting at `step`, in the epoch that has this seed.

    A setting's random bits depend on a hash of its name, so adding a setting changes no other.
    """
    return {
        name: setting.draw(
            *random_words(seed, Purpose.SETTING, *step, np.uint32(zlib.crc32(name.encode())))[:2]
        )
        for name, setting in settings
    }


def look_up_options(settings: Mapping[str, Setting], drawn: dict[str, Array]) -> dict[str, Array]:
    """The drawn settings, with the index that was drawn for each `OneOf` replaced by its option."""
    return {
        name: take(read_data(setting.options, name), drawn[name], 0)
        if isinstance(setting, OneOf)
        else drawn[name]
        for name, setting in settings.items()
    }


def item_seeds(seed: Seed, position: Wide) -> Wide:
    """A seed for each position. It has 63 random bits, so that it fits an int64."""
    high, low, _, _ = random_words(seed, Purpose.ITEM, *position)
    return Wide(high >> 1, low)


def as_keys(seeds: Wide) -> Array:
    return jax.random.wrap_key_data(jnp.stack(seeds, axis=-1), impl="threefry2x32")
