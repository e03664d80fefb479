"""Reading a policy that is written in labels: a dict, a Series, a function or a DataFrame."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from drl_agents.planning.policies import format_position
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import check_array_size, check_numbers
from drl_envs.labels import Labels, ModelLabels, format_labels

# The probabilities of a state may be rounded, as by a spreadsheet, by this much in total.
SUM_TOLERANCE = 0.011
RETURN_COLUMNS, COST_COLUMNS = ("min_return", "max_return"), ("min_cost", "max_cost")
NUMERIC_COLUMNS = ("probability", "prob", "step", *RETURN_COLUMNS, *COST_COLUMNS)


class Choices(NamedTuple):
    """One entry for each action that a policy takes in a state, by index.

    `steps` and the ranges of the return so far, (2, n), are None if it does not depend on them.
    `unknown_states` are the labels that it names and the model lacks.
    """

    states: Ints
    actions: Ints
    probabilities: Floats
    steps: Ints | None
    returns: Floats | None
    unknown_states: list[Any]

    def tabulate(self, labels: ModelLabels) -> Floats:
        """Return the probabilities (S, A), or (H, S, A) with `steps`; 0 for an omitted state."""
        axes = () if self.steps is None else (self.steps,)
        shape = (*(int(each.max()) + 1 for each in axes), *labels.shape)
        check_array_size("policy", *shape)
        table, is_named = np.zeros(shape), np.zeros(shape[:-1], np.bool_)
        np.add.at(table, (*axes, self.states, self.actions), self.probabilities)
        is_named[*axes, self.states] = True
        totals = table.sum(axis=-1)
        for *step, state in np.argwhere(is_named & ~(np.abs(totals - 1) <= SUM_TOLERANCE))[:1]:
            raise ValueError(
                f"the probabilities of policy in {format_position(labels, state, *step)} sum to "
                f"{totals[*step, state]:g}, not to 1"
            )
        table[is_named] /= totals[is_named][:, None]
        return table


def is_frame(policy: object) -> bool:
    """Return whether `policy` is a DataFrame, without importing pandas."""
    return hasattr(type(policy), "iterrows")


def is_labelled_form(policy: Any, labels: ModelLabels) -> bool:
    """Return whether `policy` is a dict, a Series, a table or a plain function."""
    if is_frame(policy):
        # Without labels or an action column, a DataFrame is an array of probabilities.
        return not labels.is_default or bool(find_label_columns(policy.columns, labels.actions))
    is_agent = hasattr(policy, "predict") or hasattr(policy, "policy_probabilities")
    return not is_agent and (hasattr(policy, "items") or callable(policy))


class TableSetting(NamedTuple):
    """The discount that `to_frame` recorded in a policy's table, and the number of its steps."""

    gamma: float | None
    horizon: int | None


def read_table_setting(frame: Any, labels: ModelLabels) -> TableSetting:
    """Return the defaults that a policy's table gives to a planner."""
    if not frame.attrs.get("is_complete", True):
        raise ValueError(
            "the table of policy does not list every step of its episodes; pass the policy itself"
        )
    index = find_numeric_columns(frame.columns, labels).get("step")
    horizon = None if index is None else int(_check_steps(frame.iloc[:, index]).max(initial=0)) + 1
    return TableSetting(frame.attrs.get("gamma"), horizon)


def read_choices(policy: Any, labels: ModelLabels, is_relevant: Bools, owner: str) -> Choices:
    """Return the choices of `policy` in the relevant states, (S,), of the model or log `owner`."""
    numbers: Mapping[str, Any] = {}
    entries: Iterable[tuple[Any, Any, Any]]
    if is_frame(policy) and find_label_columns(list(policy.columns), labels.actions):
        entries, numbers = _read_rows(policy, labels)
    elif is_frame(policy):
        entries = _expand_choices(policy.iterrows(), labels.actions)
    elif callable(policy):
        queried = map(labels.states.__getitem__, np.flatnonzero(is_relevant))
        entries = _expand_choices(((each, policy(each)) for each in queried), labels.actions)
    else:
        entries = _expand_choices(policy.items(), labels.actions)

    rows, unknown_states = [], {}
    for row, (state_label, action_label, probability) in enumerate(entries):
        if (state := labels.states.resolve(state_label)) is None:
            unknown_states[repr(state_label)] = state_label
        if state is None or not is_relevant[state]:
            continue
        if not isinstance(probability, Real) or not float(probability) >= 0:
            raise ValueError(f"policy has the probability {probability!r} in {state_label!r}")
        if (action := labels.actions.resolve(action_label)) is None and probability:
            raise ValueError(
                f"policy takes the action {action_label!r} in the state {state_label!r}, but the "
                f"{owner}'s actions are {format_labels(labels.actions)}"
            )
        rows.append((row, state, action or 0, probability))
    if is_relevant.any() and not rows:
        raise ValueError(
            f"policy names none of the {owner}'s states, {format_labels(labels.states)}"
        )
    columns = np.array(rows, np.float64).reshape(-1, 4).T
    kept_rows, states, actions = columns[:3].astype(np.intp)
    steps, returns = _read_conditions({name: each[kept_rows] for name, each in numbers.items()})
    return Choices(states, actions, columns[3], steps, returns, list(unknown_states.values()))


def find_label_columns(header: Sequence[Hashable], labels: Labels) -> list[int]:
    """Return the indices of the columns of `labels`, else that of "state" or "action"; or none."""
    names = [_normalise_name(name) for name in header]
    for candidates in labels.columns, [labels.kind]:
        if candidates and all(_normalise_name(each) in names for each in candidates):
            return [names.index(_normalise_name(each)) for each in candidates]
    return []


def find_numeric_columns(header: Sequence[Hashable], labels: ModelLabels) -> dict[str, int]:
    """Return the indices of those `NUMERIC_COLUMNS` that are not part of a label."""
    used = find_label_columns(header, labels.states) + find_label_columns(header, labels.actions)
    indices = {_normalise_name(name): i for i, name in enumerate(header) if i not in used}
    return {name: indices[name] for name in NUMERIC_COLUMNS if name in indices}


def _normalise_name(name: Hashable) -> str:
    return str(name).strip().casefold().replace(" ", "_")


def _expand_choices(
    choices: Iterable[tuple[Any, Any]], actions: Labels
) -> Iterator[tuple[Any, Any, Any]]:
    """Yield (state, action, probability) for each state's action, dict or probabilities (A,)."""
    for state, choice in choices:
        items: Iterable[tuple[Any, Any]] = [(choice, 1)]
        if hasattr(choice, "items"):
            items = choice.items()
        elif _is_array(choice) and actions.find(choice) is None:
            values = list(choice) if isinstance(choice, list | tuple) else np.ravel(choice).tolist()
            if len(values) == 1 and actions.resolve(values[0]) is not None:
                items = [(values[0], 1)]
            elif len(values) == len(actions):
                items = zip(actions, values, strict=True)
        yield from ((state, action, probability) for action, probability in items)


def _is_array(value: object) -> bool:
    return isinstance(value, list | tuple) or hasattr(value, "__array__")


def _read_rows(
    frame: Any, labels: ModelLabels
) -> tuple[Iterable[tuple[Any, Any, Any]], Mapping[str, Any]]:
    """Return each row's (state, action, probability), and the table's other numeric columns."""
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    header = list(frame.columns)

    def read_labels(kind: Labels) -> list[Any]:
        if not (indices := find_label_columns(header, kind)):
            if frame.index.dtype.kind not in "iu":
                return list(frame.index)
            names = map(_normalise_name, kind.columns)
            missing = (each for each in names if each not in map(_normalise_name, header))
            raise ValueError(
                f"policy's {next(missing, kind.kind)!r} is not among the columns {header}"
            )
        cells = frame.iloc[:, indices]
        for row in cells.index[cells.isna().any(axis=1)][:1]:
            raise ValueError(f"row {row}: the policy's {kind.kind} is missing")
        columns = [cells.iloc[:, index].tolist() for index in range(len(indices))]
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    numbers = {
        name: check_numbers(f"policy's {name}", frame.iloc[:, index].tolist())
        for name, index in find_numeric_columns(header, labels).items()
    }
    probabilities = numbers.get("probability", numbers.get("prob", np.ones(len(frame))))
    columns = read_labels(labels.states), read_labels(labels.actions), probabilities.tolist()
    return zip(*columns, strict=True), numbers


def _read_conditions(numbers: Mapping[str, Any]) -> tuple[Ints | None, Floats | None]:
    """Return the steps and the ranges of the return so far, from a table's numeric columns."""
    steps, returns = _check_steps(numbers["step"]) if "step" in numbers else None, None
    for names, sign in (RETURN_COLUMNS, 1), (COST_COLUMNS[::-1], -1):
        if all(name in numbers for name in names):
            returns = sign * np.array([numbers[name] for name in names], np.float64)
    return steps, returns


def _check_steps(values: Any) -> Ints:
    steps = check_numbers("policy's step", values)
    if (is_invalid := ~((steps >= 0) & (steps < 2**31) & (steps == np.floor(steps)))).any():
        raise ValueError(f"policy's step must be an integer from 0, not {steps[is_invalid][0]}")
    return steps.astype(np.intp)
