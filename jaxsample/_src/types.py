"""Type aliases that the whole package uses."""

from collections.abc import Sequence

import jax
import numpy as np
import numpy.typing as npt

AnyArray = jax.Array | np.ndarray
"""An array that has been read: on a device, traced, or still on the host."""

ArrayInput = jax.typing.ArrayLike | npt.ArrayLike
"""An array as users hold it: a number, a nested list, or an array of JAX, NumPy or pandas."""

AxisName = str | tuple[str, ...]
"""One axis of a device mesh, or several that are used together."""

Shape = int | Sequence[int]
