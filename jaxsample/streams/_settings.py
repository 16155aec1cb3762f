"""What travels with the indices: settings drawn for each batch, and a seed for each item."""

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
        if not (math.isfinite(self.high - self.low) and self._first <= self._last):
            raise ValueError(f"{self} must be finite and hold a float32")

    @property
    def _first(self) -> np.float32:
        nearest = np.float32(self.low)
        return nearest if float(nearest) >= self.low else np.nextafter(nearest, np.float32("inf"))

    @property
    def _last(self) -> np.float32:
        nearest = np.float32(self.high)
        return nearest if float(nearest) < self.high else np.nextafter(nearest, np.float32("-inf"))

    def draw(self, high: Array, low: Array) -> Array:
        share = fraction_as_float(high, low)
        return ((1 - share) * self.low + share * self.high).clip(self._first, self._last)


@dataclasses.dataclass(frozen=True, eq=False)
class OneOf:
    """One of `options`, all equally likely: numbers in JAX, and any objects in torch."""

    options: Sequence[Any]

    def __post_init__(self) -> None:
        if isinstance(self.options, set | frozenset):
            raise TypeError("options must be in an order, and a set's differs between processes")
        object.__setattr__(self, "options", tuple(self.options))
        if not self.options:
            raise ValueError("OneOf needs at least one option")


Setting = Integers | Reals | OneOf
Settings = tuple[tuple[str, Integers | Reals], ...]


def read_settings(settings: Mapping[str, Setting]) -> Settings:
    """A hashable form, in which a `OneOf` stands for the number of its option."""
    for name, setting in settings.items():
        if not (isinstance(name, str) and isinstance(setting, Setting)):
            raise TypeError(f"settings must map names to Integers, Reals or OneOf, got {name!r}")
    return tuple(
        (name, Integers(0, len(kind.options), inclusive=False) if isinstance(kind, OneOf) else kind)
        for name, kind in settings.items()
    )


def draw_settings(seed: Seed, settings: Settings, step: Wide) -> dict[str, Array]:
    """Each setting is addressed by its name, so that adding one changes no other."""
    return {
        name: setting.draw(
            *random_words(seed, Purpose.SETTING, *step, np.uint32(zlib.crc32(name.encode())))[:2]
        )
        for name, setting in settings
    }


def look_up_options(settings: Mapping[str, Setting], drawn: dict[str, Array]) -> dict[str, Array]:
    return {
        name: take(read_data(kind.options, name), drawn[name], 0)
        if isinstance(kind, OneOf)
        else drawn[name]
        for name, kind in settings.items()
    }


def item_seeds(seed: Seed, position: Wide) -> Wide:
    """63 random bits for each position, which fit an int64."""
    high, low, _, _ = random_words(seed, Purpose.ITEM, *position)
    return Wide(high >> 1, low)


def as_keys(seeds: Wide) -> Array:
    return jax.random.wrap_key_data(jnp.stack(seeds, axis=-1), impl="threefry2x32")
