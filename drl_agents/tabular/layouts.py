"""A Gymnasium space as JSON data, which saved agents contain."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

# {"tuple": [layout, ...]}, {"dict": [[key, layout], ...]}, or a leaf. A leaf has "low", "dtype" and
# one of "sizes" for a discrete space, "high" for an integer Box, and "text" for strings.
type Layout = dict[str, Any]
# The location of a leaf: its key and the number of components, at each level.
type LeafPath = tuple[tuple[Any, int], ...]

MAX_TEXT_LENGTH = 2**16


def describe_space(space: spaces.Space[Any], name: str) -> Layout:
    """Return the layout of an "observation" or "action" space; raise TypeError if it has none."""
    dtype = np.dtype(space.dtype or object)
    match space:
        case spaces.Tuple():
            return {"tuple": [describe_space(each, name) for each in space.spaces]}
        case spaces.Dict():
            return {"dict": [[key, describe_space(each, name)] for key, each in space.items()]}
        case spaces.Discrete():
            low, sizes = np.asarray(space.start), np.asarray(space.n)
        case spaces.MultiDiscrete():
            low, sizes = space.start, space.nvec
        case spaces.MultiBinary():
            low, sizes = np.zeros(space.shape, dtype=int), np.full(space.shape, 2)
        case spaces.Box() if name == "observation" and dtype.kind in "biu":
            return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": dtype.name}
        case _ if name == "observation" and dtype.kind == "U":
            return {"low": "", "text": True, "dtype": "str"}
        case _:
            kinds = "MultiBinary, an integer Box," if name == "observation" else "MultiBinary,"
            raise TypeError(
                f"a tabular agent needs a finite {name} space (Discrete, MultiDiscrete, {kinds} "
                f"or a Tuple or Dict of these), not {space}. Discretise it with "
                f"gymnasium.wrappers.Discretize{name.title()}, or use a deep agent such as "
                "drl_agents.deep.C51"
            )
    return {"low": low.tolist(), "sizes": sizes.tolist(), "dtype": dtype.name}


def is_enumerable(layout: Layout) -> bool:
    """Return whether every leaf is a discrete space."""
    return all("sizes" in leaf for _, leaf in iterate_leaves(layout))


def build_space(layout: Layout) -> spaces.Space[Any]:
    if "tuple" in layout:
        return spaces.Tuple(map(build_space, layout["tuple"]))
    if "dict" in layout:
        return spaces.Dict([(key, build_space(each)) for key, each in layout["dict"]])
    if "text" in layout:
        return spaces.Text(MAX_TEXT_LENGTH, min_length=0)
    low, dtype = np.array(layout["low"]), layout["dtype"]
    if "high" in layout:
        return spaces.Box(low.astype(dtype), np.array(layout["high"], dtype), dtype=dtype)
    sizes = np.array(layout["sizes"])
    if not sizes.ndim:
        return spaces.Discrete(int(sizes), start=int(low), dtype=dtype)
    if dtype == "int8" and not low.any() and (sizes == 2).all():
        return spaces.MultiBinary(sizes.size if sizes.ndim == 1 else sizes.shape)
    return spaces.MultiDiscrete(sizes, dtype=dtype, start=low)


def iterate_leaves(layout: Layout, path: LeafPath = ()) -> Iterator[tuple[LeafPath, Layout]]:
    if "low" in layout:
        yield path, layout
        return
    components = layout["dict"] if "dict" in layout else list(enumerate(layout["tuple"]))
    for key, component in components:
        yield from iterate_leaves(component, (*path, (key, len(components))))


def build_element(layout: Layout, leaves: Iterator[Any]) -> Any:
    """Return the element that has these `leaves`, in the order of `iterate_leaves`."""
    if "tuple" in layout:
        return tuple(build_element(each, leaves) for each in layout["tuple"])
    if "dict" in layout:
        return {key: build_element(each, leaves) for key, each in layout["dict"]}
    return next(leaves)
