"""Labels as JSON, for saved files. Loading constructs only the classes that are listed here."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

from drl_envs.labels import NUMPY_SCALARS, Labels, ModelLabels, check_labels
from drl_envs.wrappers import format_class_name


def _get_time_fields(time: Any) -> tuple[Any, ...]:
    if time.tzinfo is not None:
        raise TypeError(f"cannot save the label {time!r}, which has a time zone; use its text")
    return *time.timetuple()[:6], time.microsecond


# The constructor arguments of each class that JSON lacks. A tuple is saved as a list.
CLASS_ARGUMENTS: Mapping[str, Callable[[Any], tuple[Any, ...]]] = frozendict(
    {
        "builtins.bytes": lambda label: (tuple(label),),
        "builtins.frozenset": lambda label: (tuple(label),),
        "datetime.date": lambda label: label.timetuple()[:3],
        "datetime.datetime": _get_time_fields,
        "decimal.Decimal": lambda label: (str(label),),
        "fractions.Fraction": lambda label: label.as_integer_ratio(),
        "pandas.Interval": lambda label: (label.left, label.right, label.closed),
        "pandas.Timestamp": lambda label: (label.isoformat(),),
    }
)


def export_labels(labels: ModelLabels) -> dict[str, Any]:
    """Return `labels` as data for `json.dumps`, or raise a TypeError that names a label."""
    data: dict[str, Any] = {"has_costs": labels.has_costs}
    for each in labels.states, labels.actions:
        data[f"{each.kind}_labels"] = None if each.is_default else list(map(_export_label, each))
        data[f"{each.kind}_columns"] = list(map(_export_label, each.columns))
    return data


def restore_labels(data: Mapping[str, Any] | None, n_states: int, n_actions: int) -> ModelLabels:
    """Invert `export_labels`. A file from before labels were saved has no `data`."""
    if data is None:
        return ModelLabels.from_shape(n_states, n_actions)

    def restore_kind(kind: str, count: int) -> Labels:
        saved = data[f"{kind}_labels"]
        labels = check_labels(kind, None if saved is None else map(_restore_label, saved), count)
        return Labels(kind, labels[:], map(_restore_label, data[f"{kind}_columns"]))

    states, actions = restore_kind("state", n_states), restore_kind("action", n_actions)
    return ModelLabels(states, actions, bool(data["has_costs"]))


def _export_label(label: Any) -> Any:
    if isinstance(label, NUMPY_SCALARS):
        label = label.item()
    if label is None or isinstance(label, str | int | float):
        return label
    if isinstance(label, tuple):
        return list(map(_export_label, label))
    if (name := format_class_name(type(label))) in CLASS_ARGUMENTS:
        return {"class": name, "arguments": _export_label(CLASS_ARGUMENTS[name](label))}
    raise TypeError(
        f"cannot save the label {label!r:.100} without pickle, because it has the type "
        f"{type(label).__name__}; use text, numbers, dates, or tuples of them"
    )


def _restore_label(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_restore_label, data))
    if not isinstance(data, dict):
        return data
    if (name := data["class"]) not in CLASS_ARGUMENTS:
        raise ValueError(f"it has a label of the unknown class {name!r}")
    return resolve_name(name)(*_restore_label(data["arguments"]))
