"""Indexing the elements of a finite Gymnasium space."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from drl_agents.tabular.layouts import (
    Layout,
    LeafPath,
    build_element,
    build_space,
    is_enumerable,
    iterate_leaves,
)
from drl_agents.tabular.observed_space import ObservedSpace
from drl_envs.arrays import Ints
from drl_envs.checks import check_array_size, format_first_index


class FiniteSpace:
    """Indexes elements as mixed-radix numbers from 0, with the last digit varying fastest.

    `name` is "observation" or "action", for error messages.
    """

    def __init__(self, layout: Layout, name: str) -> None:
        self.layout, self.name = layout, name
        self._leaves = [
            (path, np.array(leaf["low"], dtype=np.int64), np.array(leaf["sizes"], dtype=np.int64))
            for path, leaf in iterate_leaves(layout)
        ]
        self._radices = [int(size) for _, _, sizes in self._leaves for size in sizes.flat]
        self.size = self.count = math.prod(self._radices)
        check_array_size(f"a table over this {name} space", self.size)
        # Whether every element is its own index.
        self.is_identity = bool(layout.get("low") == 0)
        self._index_cache: dict[Hashable, int] = {}

    def to_space(self) -> spaces.Space[Any]:
        return build_space(self.layout)

    def check_compatible(self, other: ObservationSpace) -> None:
        """Raise a ValueError if `other` indexes its elements differently."""
        expected, actual = (
            [(path, leaf["low"], leaf.get("sizes")) for path, leaf in iterate_leaves(space.layout)]
            for space in (self, other)
        )
        if actual != expected:
            raise ValueError(
                f"env must have the agent's {self.name} space {self.to_space()}, "
                f"not {other.to_space()}"
            )

    def encode_element(self, element: Any) -> int:
        """Return the index of one element, which is validated on first use and then cached."""
        key = element if type(element) is int else _make_cache_key(element)
        if (index := self._index_cache.get(key)) is None:
            indices = self.encode_batch(element)
            if indices.ndim:
                raise ValueError(f"{self.name} must be a single one, not a batch of {indices.size}")
            index = self._index_cache[key] = int(indices)
        return index

    def encode_batch(self, elements: Any) -> Ints:
        """Return the indices (n,) of a batch, or the index of one element with shape ()."""
        if (
            self.is_identity
            and isinstance(elements, int | np.integer)
            and 0 <= elements < self.size
        ):
            return np.asarray(elements, dtype=np.intp)
        digits = []
        for path, low, sizes in self._leaves:
            leaf = self._read_leaf(elements, path, low, sizes)
            batch_shape = leaf.shape[: leaf.ndim - low.ndim]
            digits += list(np.moveaxis(leaf.reshape(*batch_shape, -1), -1, 0))
        if len({np.shape(digit) for digit in digits}) > 1:
            raise ValueError(f"the components of the {self.name} have different batch sizes")
        return np.asarray(np.ravel_multi_index(digits, self._radices))

    find_batch = encode_batch

    def decode_indices(self, indices: int | Ints) -> Any:
        """Return the element with this index, or the batch with these indices."""
        if self.is_identity:
            return np.asarray(indices, dtype=self.layout["dtype"])[()]
        digits: Iterator[Any] = iter(np.unravel_index(indices, self._radices))
        leaves = []
        for (_, low, _), (_, leaf) in zip(self._leaves, iterate_leaves(self.layout), strict=True):
            flat = np.stack([next(digits) for _ in range(low.size)], axis=-1)
            # Indexing by () turns a 0-d array, which toy-text envs reject, into a scalar.
            leaves.append(
                (flat.reshape(flat.shape[:-1] + low.shape) + low).astype(leaf["dtype"])[()]
            )
        return build_element(self.layout, iter(leaves))

    def format_element(self, index: int | np.integer) -> str:
        """Return the element with this index as text, without NumPy's type names."""
        with np.printoptions(legacy="1.25"):
            return str(self.decode_indices(int(index)))

    def _read_leaf(self, elements: Any, path: LeafPath, low: Ints, sizes: Ints) -> Ints:
        """Return the validated digits of one leaf of `elements`."""
        name = self.name + "".join(f"[{key!r}]" for key, _ in path)
        try:
            for key, component_count in path:
                if len(elements) != component_count:
                    raise ValueError(f"it has {len(elements)} components, not {component_count}")
                elements = elements[key]
            values = np.asarray(elements)
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot be read: {error}") from None
        if values.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold integers, not {elements!r}")
        if sizes.shape not in (values.shape, values.shape[1:]):
            raise ValueError(
                f"{name} must have shape {sizes.shape}, with a leading axis for a batch, "
                f"not {values.shape}"
            )
        digits = values - low
        is_invalid = ~((digits >= 0) & (digits < sizes) & (digits == np.rint(digits)))
        if is_invalid.any():
            value, minimum, size = (
                np.broadcast_to(x, is_invalid.shape)[is_invalid][0] for x in (values, low, sizes)
            )
            raise ValueError(
                f"{format_first_index(name, is_invalid)} must be an integer from {minimum} "
                f"to {minimum + size - 1}, not {value}"
            )
        return np.asarray(digits, dtype=np.intp)


type ObservationSpace = FiniteSpace | ObservedSpace


def index_observations(layout: Layout) -> ObservationSpace:
    """Return the index of an observation space: complete if it can be enumerated."""
    return FiniteSpace(layout, "observation") if is_enumerable(layout) else ObservedSpace(layout)


def _make_cache_key(element: Any) -> Hashable:
    if isinstance(element, np.ndarray):
        return element.dtype, element.shape, element.tobytes()
    if isinstance(element, tuple | list):
        return tuple([each if type(each) is int else _make_cache_key(each) for each in element])
    if isinstance(element, dict):
        return frozenset((key, _make_cache_key(each)) for key, each in element.items())
    return element if isinstance(element, np.generic) else repr(element)
