"""Indexing the observations that occur, for spaces that are too large to enumerate."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from drl_agents.tabular.layouts import Layout, LeafPath, build_element, build_space, iterate_leaves
from drl_envs.arrays import Ints

INITIAL_CAPACITY = 16

# The bytes of each array leaf of an observation, or the string of a text leaf.
type Key = tuple[bytes | str, ...]


class ObservedSpace:
    """Indexes observations in the order of their first occurrence.

    `size` is the number of indices that the tables have room for, and `count` the number in use.
    The last index is never assigned: it stands for every observation that has not occurred.
    """

    name, is_identity = "observation", False

    def __init__(self, layout: Layout) -> None:
        self.layout, self.size = layout, INITIAL_CAPACITY
        # The dtype and shape of each leaf; None for text.
        self._leaves = [
            (path, None if "text" in leaf else np.dtype(leaf["dtype"]), np.shape(leaf["low"]))
            for path, leaf in iterate_leaves(layout)
        ]
        self._indices: dict[Key, int] = {}
        self._keys: list[Key] = []

    @property
    def count(self) -> int:
        return len(self._keys)

    def to_space(self) -> spaces.Space[Any]:
        return build_space(self.layout)

    def check_compatible(self, other: Any) -> None:
        """Raise a ValueError if `other` has different components."""
        if not isinstance(other, ObservedSpace) or other._leaves != self._leaves:
            raise ValueError(
                f"env must have the agent's observation space {self.to_space()}, "
                f"not {other.to_space()}"
            )

    def reserve_indices(self, index_count: int) -> None:
        """Increase `size`, if necessary, to leave room for `index_count` new observations."""
        while self.size <= self.count + index_count:
            self.size *= 2

    def encode_element(self, element: Any) -> int:
        """Return the index of one observation of the env, and assign one if it is new."""
        leaves = []
        for path, dtype, _ in self._leaves:
            leaf = _select_leaf(element, path)
            leaves.append(str(leaf) if dtype is None else np.asarray(leaf, dtype).tobytes())
        return self._add_key(tuple(leaves))

    def encode_batch(self, elements: Any) -> Ints:
        """Like `encode_element`, for a batch."""
        keys, shape = self._build_keys(elements)
        return np.fromiter(map(self._add_key, keys), np.intp).reshape(shape)

    def find_batch(self, elements: Any) -> Ints:
        """Return the indices (n,) of a batch, or the index () of one element. Assign none."""
        keys, shape = self._build_keys(elements)
        indices = [self._indices.get(key, self.size - 1) for key in keys]
        return np.array(indices, np.intp).reshape(shape)

    def decode_indices(self, indices: int | Ints) -> Any:
        """Return the observation with this index, or the batch with these indices."""
        if not np.ndim(indices):
            return self._decode_key(self._keys[indices])
        return build_element(
            self.layout, self._stack_leaves([self._keys[i] for i in np.ravel(indices)])
        )

    def split_batch(self, elements: Any) -> list[Any]:
        """Return the elements of a batch, or a list of the one element."""
        return list(map(self._decode_key, self._build_keys(elements)[0]))

    def format_element(self, index: int | np.integer) -> str:
        """Return a short description; an image would fill the message."""
        return f"number {index}" if index < self.count else "that has not occurred"

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the observations by leaf, and `size`."""
        leaves = {str(index): each for index, each in enumerate(self._stack_leaves(self._keys))}
        return {**leaves, "size": np.asarray(self.size)}

    def restore_arrays(self, arrays: dict[str, NDArray[Any]]) -> None:
        """Replace the observations with those of `export_arrays`."""
        leaves = (arrays[str(index)] for index in range(len(self._leaves)))
        keys, _ = self._build_keys(build_element(self.layout, leaves))
        if not len(set(keys)) == len(keys) < arrays["size"]:
            raise ValueError("its observations are repeated, or exceed its tables")
        self._keys, self.size = keys, int(arrays["size"])
        self._indices = {key: index for index, key in enumerate(keys)}

    def _decode_key(self, key: Key) -> Any:
        return build_element(self.layout, (leaf[0] for leaf in self._stack_leaves([key])))

    def _add_key(self, key: Key) -> int:
        index = self._indices.setdefault(key, len(self._keys))
        if index == len(self._keys):
            self._keys.append(key)
        return index

    def _build_keys(self, elements: Any) -> tuple[list[Key], tuple[int, ...]]:
        """Validate one element or a batch; return the keys, and the batch's shape."""
        columns, batch_shapes = [], set()
        for path, dtype, shape in self._leaves:
            name = self.name + "".join(f"[{key!r}]" for key, _ in path)
            try:
                values = np.asarray(_select_leaf(elements, path))
                cast = values.astype(dtype or str)
            except (LookupError, TypeError, ValueError) as error:
                raise ValueError(f"{name} cannot be read: {error}") from None
            if shape not in (values.shape, values.shape[1:]):
                raise ValueError(
                    f"{name} must have shape {shape}, with a leading axis for a batch, "
                    f"not {values.shape}"
                )
            if dtype is not None and not np.array_equal(cast, values):
                raise ValueError(f"{name} must hold integers of type {dtype}, not {values}")
            batch_shapes.add(values.shape[: values.ndim - len(shape)])
            rows = cast.reshape(-1, *shape)
            columns.append(rows.tolist() if dtype is None else [row.tobytes() for row in rows])
        if len(batch_shapes) > 1:
            raise ValueError(f"the components of the {self.name} have different batch sizes")
        return list(zip(*columns, strict=True)), batch_shapes.pop()

    def _stack_leaves(self, keys: list[Any]) -> Iterator[NDArray[Any]]:
        for index, (_, dtype, shape) in enumerate(self._leaves):
            column = [key[index] for key in keys]
            if dtype is None:
                yield np.array(column, dtype=str)
            else:
                yield np.frombuffer(bytearray().join(column), dtype).reshape(len(keys), *shape)


def _select_leaf(element: Any, path: LeafPath) -> Any:
    for key, _ in path:
        element = element[key]
    return element
