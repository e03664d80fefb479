"""The user's names for states and actions, and their correspondence to indices."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drl_envs.arrays import Ints
from drl_envs.checks import check_index, check_numbers

MAX_PRINTED_LABELS = 8
NUMPY_SCALARS = (np.number, np.bool_, np.str_)


class Index(int):
    """The index of a state or an action, in an argument that takes a label.

    It is needed only if the labels are numbers too: with the states 1 to 10, ``1`` is the first
    state and ``Index(1)`` the second. ``mdp.state_labels.index`` returns this class.

    Examples
    --------
    >>> states = Labels("state", range(1, 11))
    >>> states.encode("state", 1), states.encode("state", Index(1))
    (0, 1)
    """

    __slots__ = ()


class Labels(Sequence[Any]):
    """The distinct labels of the states or the actions of a model, in index order.

    `kind` is "state" or "action". `columns` are the names that they have in the user's table; with
    several, each label is a tuple.
    """

    def __init__(self, kind: str, values: Iterable[Any], columns: Iterable[Hashable] = ()) -> None:
        self.kind, self.columns = kind, tuple(columns)
        self._values = values if isinstance(values, range) else _normalise_labels(tuple(values))
        # Whether each label is its own index.
        self.is_default = self._values == range(len(self._values))

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        return self._values[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Labels) and self._values == other._values:
            return True
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(self._values if self.is_default else list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Labels, (self.kind, self._values, self.columns)

    def find(self, label: Any) -> int | None:
        """Return the index of `label`, also given its text or a number in its bin; else None."""
        if isinstance(label, list | np.ndarray):
            label = tuple(label) if np.iterable(label) else np.asarray(label).item()
        try:
            return self._indices[label]
        except TypeError:
            return None
        except KeyError:
            pass
        if isinstance(label, tuple):
            return self._find_components(label)
        if isinstance(label, Real) and self._bins:
            return next((index for index, bin_ in self._bins if label in bin_), None)
        # A CSV file escapes a formula with an apostrophe. A spreadsheet writes 2.0 as 2, and pandas
        # writes 2 as 2.0 in a column with blanks.
        text = str(label)
        spellings = text, text.removeprefix("'"), text.removesuffix(".0"), f"{text}.0"
        return next((self._texts[each] for each in spellings if each in self._texts), None)

    def index(self, label: Any, /) -> Index:  # type: ignore[override]
        """Return the index of `label`, or raise a ValueError."""
        if (index := self.find(label)) is None:
            raise ValueError(f"there is no {self.kind} {label!r} among {format_labels(self)}")
        return Index(index)

    def resolve(self, value: Any) -> int | None:
        """Return the index of a label or an `Index`, else None.

        If no label is a number, any integer is an index.
        """
        if not isinstance(value, Index):
            if (index := self.find(value)) is not None or self._has_numbers:
                return index
            if isinstance(value, np.ndarray) and not value.ndim:
                value = value.item()
        return int(value) if isinstance(value, Integral) and 0 <= int(value) < len(self) else None

    def encode(self, name: str, value: Any) -> int:
        """Return ``resolve(value)``, or raise an error that names the argument `name`."""
        if isinstance(value, Index) or (self.is_default and not isinstance(value, str)):
            return check_index(name, value, len(self))
        if (index := self.resolve(value)) is not None:
            return index
        options = f"one of the {self.kind}s {format_labels(self)}"
        if self.is_default:
            options = f"from 0 to {len(self) - 1}"
        raise ValueError(f"{name} must be {options}, not {value!r:.100}")

    def encode_batch(self, name: str, values: Any) -> Ints:
        """Return the indices (n,) of a list or an array, or that of one label with shape ()."""
        is_batch = isinstance(values, list | range) or getattr(values, "ndim", 0) > 0
        if is_batch:
            return np.array([self.encode(name, each) for each in values], np.intp)
        return np.asarray(self.encode(name, values), np.intp)

    def decode(self, indices: Any) -> Any:
        """Return the label of one index, or an array of the labels of several."""
        if self.is_default:
            return indices
        return self._array[indices] if np.ndim(indices) else self._values[indices]

    def tabulate_values(self, name: str, values: Any) -> NDArray[Any]:
        """Return one number per label, from an array, or from a dict or Series that omits zeros."""
        if not hasattr(values, "items"):
            return check_numbers(name, values, (len(self),))
        entries = {self.encode(f"a key of {name}", key): value for key, value in values.items()}
        table = np.zeros(len(self))
        table[list(entries)] = check_numbers(name, list(entries.values()), (len(entries),))
        return table

    def format_label(self, index: int | np.integer) -> str:
        """Return, for example, "state 'worn'", for a message."""
        return f"{self.kind} {self[index]!r}"

    def _find_components(self, label: tuple[Any, ...]) -> int | None:
        if len(self.columns) < 2 or len(label) != len(self.columns):
            return None
        indices = list(map(Labels.find, self._components, label, strict=True))
        if None in indices:
            return None
        components = map(Labels.__getitem__, self._components, indices, strict=True)
        return self._indices.get(tuple(components))

    @cached_property
    def _indices(self) -> dict[Any, int]:
        return {label: index for index, label in enumerate(self._values)}

    @cached_property
    def _texts(self) -> dict[str, int]:
        """The index by `str`; for a tuple also by its components, as in "north,3"."""
        texts = {
            ",".join(map(str, label)): index
            for index, label in enumerate(self._values)
            if isinstance(label, tuple)
        }
        return texts | {str(label): index for index, label in enumerate(self._values)}

    @cached_property
    def _bins(self) -> list[tuple[int, Any]]:
        """The labels that are intervals, as `pandas.Interval` is, with their indices."""
        return [item for item in enumerate(self._values) if hasattr(item[1], "closed_right")]

    @cached_property
    def _components(self) -> list[Labels]:
        return [Labels(self.kind, dict.fromkeys(each)) for each in zip(*self, strict=True)]

    @cached_property
    def _has_numbers(self) -> bool:
        """Whether an integer could be mistaken for a label."""
        has_digits = any(map(str.isdecimal, self._texts))
        return has_digits or bool(self._bins) or any(isinstance(each, Real) for each in self)

    @cached_property
    def _array(self) -> NDArray[Any]:
        if set(map(type, self._values)) in ({int}, {float}, {bool}):
            return np.array(self._values)
        return np.fromiter(self._values, object, len(self))


class ModelLabels(NamedTuple):
    """The terms in which a model and its results are shown: its labels, and rewards or costs."""

    states: Labels
    actions: Labels
    has_costs: bool = False

    @staticmethod
    def from_shape(n_states: int, n_actions: int) -> ModelLabels:
        """Return the labels of a model that has none: the indices."""
        return ModelLabels(Labels("state", range(n_states)), Labels("action", range(n_actions)))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), len(self.actions)

    @property
    def is_default(self) -> bool:
        """Whether every state and action is labelled by its index."""
        return self.states.is_default and self.actions.is_default

    def format_pair(self, pair: int | np.integer) -> str:
        """Return, for example, "state 'worn', action 'run'", for the index ``s * A + a``."""
        state, action = divmod(int(pair), len(self.actions))
        return f"{self.states.format_label(state)}, {self.actions.format_label(action)}"


def check_labels(kind: str, values: Iterable[Any] | None, count: int) -> Labels:
    """Return the argument ``<kind>_labels`` as `count` distinct labels; by default, the indices."""
    labels = values
    if not isinstance(labels, Labels) or labels.kind != kind:
        try:
            labels = Labels(kind, range(count) if values is None else values)
            distinct_count = len(labels) if labels.is_default else len(set(labels))
        except TypeError as error:
            raise TypeError(f"{kind}_labels must be a list of hashable labels: {error}") from None
        if distinct_count < len(labels):
            repeated = next(each for i, each in enumerate(labels) if labels.find(each) != i)
            raise ValueError(f"{kind}_labels has {repeated!r} more than once")
    if len(labels) != count:
        raise ValueError(f"{kind}_labels must have {count} entries, not {len(labels)}")
    return labels


def sort_integer_labels(labels: Sequence[Any]) -> tuple[list[Any], Ints]:
    """Return the integer labels in ascending order and then the others, and each one's new index.

    The integers 0 to n - 1 thus become their own indices.
    """
    integer_types = {each for each in set(map(type, labels)) if issubclass(each, Integral)}
    if not integer_types:
        return list(labels), np.arange(len(labels), dtype=np.int32)
    is_integer = np.fromiter(map(integer_types.__contains__, map(type, labels)), np.bool_)
    order = sorted(np.flatnonzero(is_integer).tolist(), key=labels.__getitem__)
    order += np.flatnonzero(~is_integer).tolist()
    new_indices = np.empty(len(labels), np.int32)
    new_indices[order] = np.arange(len(labels))
    return list(map(labels.__getitem__, order)), new_indices


def format_labels(labels: Sequence[Any]) -> str:
    """Return the first few `labels` as text."""
    text = ", ".join(map(repr, labels[:MAX_PRINTED_LABELS]))
    omitted_count = len(labels) - MAX_PRINTED_LABELS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def _normalise_labels(values: tuple[Any, ...]) -> Sequence[Any]:
    """Convert NumPy's scalars to Python's, and the integers 0 to n - 1 to a range."""
    types = set(map(type, values))
    if any(issubclass(each, NUMPY_SCALARS) for each in types):
        values = tuple(each.item() if isinstance(each, NUMPY_SCALARS) else each for each in values)
        types = set(map(type, values))
    indices = range(len(values))
    return indices if types == {int} and values == tuple(indices) else values
