"""Matching the columns of a log to their roles: state, action, reward and so on."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

# One column name, several (for a composite label), None to detect it, or False to use none.
type ColumnSelector = Hashable | Sequence[Hashable] | Literal[False] | None
# For each role that is present, the indices of its columns in the header.
type ColumnIndices = dict[str, list[int]]

# Normalised as by `_normalise_name`. The role's own name takes precedence over its aliases.
ROLE_ALIASES = {
    "state": "states s obs observation observations currentstate fromstate "
    "statefrom idstatefrom from",
    "action": "actions a act idaction",
    "reward": "rewards r rew",
    "cost": "costs",
    "probability": "probabilities prob p transitionprobability transitionprob",
    "next_state": "nextstates nextobs nextobservation nextobservations newstate newobs tostate "
    "statenext obsnext next nexts snext sprime stateprime sp s2 stateto idstateto",
    "episode": "episodes episodeid episodeindex episodeidx episodenumber ep epid epsid "
    "trajectory trajectoryid traj trajid",
    "step": "steps timestep timesteps stepid stepindex stepidx stepnumber t",
    "terminated": "terminal terminals terminateds termination terminations isterminal isterminated",
    "truncated": "truncateds truncation truncations istruncated timeout timeouts",
    "done": "dones isdone",
}
# Without a step column, the first of these that occurs orders the rows.
DATE_NAMES = ("timestamp", "datetime", "date")
REQUIRED_ROLES = ("state", "action", "reward")
MULTI_COLUMN_ROLES = ("state", "next_state", "action", "episode")


class MissingColumnError(ValueError):
    """A required or explicitly named column is not in the header."""


def find_columns(
    header: Sequence[Hashable], selectors: Mapping[str, ColumnSelector]
) -> ColumnIndices:
    """Locate the columns that `selectors` names, and detect the others by name or alias."""
    columns = {
        role: resolve_selector(header, role, selector)
        for role, selector in selectors.items()
        if selector is not None and selector is not False
    }
    assigned = {*indices for indices in columns.values()}
    unassigned = {
        index: _normalise_name(name) for index, name in enumerate(header) if index not in assigned
    }

    def detect_column(role: str, *name_groups: Sequence[str]) -> list[int]:
        """Match the first of `name_groups` that occurs in the header; return 0 or 1 indices."""
        for names in name_groups:
            if matches := [index for index, name in unassigned.items() if name in names]:
                return [_get_unique_match(header, role, matches)]
        return []

    for role, aliases in ROLE_ALIASES.items():
        if role in columns or _is_overridden(role, selectors):
            continue
        indices = []
        if role == "next_state":
            state_names = [_normalise_name(header[index]) for index in columns.get("state", [])]
            for name in state_names:
                names = ["to"] if name == "from" else [f"next{name}", f"{name}next", f"{name}prime"]
                indices += detect_column(role, names)
        if not indices and (role != "next_state" or len(state_names) == 1):
            indices = detect_column(role, [_normalise_name(role)], aliases.split())
        if indices:
            columns[role] = indices
    needs_step = "step" not in columns and selectors.get("step") is None
    if needs_step and (indices := detect_column("step", *([name] for name in DATE_NAMES))):
        is_day = unassigned[indices[0]] == "date"
        columns["date"] = indices + (detect_column("step", ["time"]) if is_day else [])
    _check_columns(header, columns)
    return columns


def has_columns(header: Sequence[Hashable], selectors: Mapping[str, ColumnSelector]) -> bool:
    """Return whether `header` has every required or named column, even if ambiguously."""
    try:
        find_columns(header, selectors)
    except ValueError as error:
        return not isinstance(error, MissingColumnError)
    return True


def has_probabilities(header: Sequence[Hashable], selectors: Mapping[str, ColumnSelector]) -> bool:
    """Return whether `header` has a column of probabilities, as a model has and a log has not."""
    if (selector := selectors.get("probability")) is not None:
        return selector is not False
    selected = (
        *(each if isinstance(each, list | tuple) else [each]) for each in selectors.values()
    )
    names = {*map(_normalise_name, header)} - {*map(_normalise_name, selected)}
    return not names.isdisjoint(["probability", *ROLE_ALIASES["probability"].split()])


def _is_overridden(role: str, selectors: Mapping[str, ColumnSelector]) -> bool:
    """Return whether the user named or disabled the column of `role`, or named its alternative."""
    if role == "done":
        return selectors.get("terminated") is not None
    alternative = selectors.get({"reward": "cost", "cost": "reward"}.get(role, role))
    return selectors.get(role) is not None or not (alternative is None or alternative is False)


def _check_columns(header: Sequence[Hashable], columns: ColumnIndices) -> None:
    roles = {*columns, *(["reward"] if "cost" in columns else [])}
    if missing := [role for role in REQUIRED_ROLES if role not in roles]:
        alternative = " or cost='my column'" if missing[0] == "reward" else ""
        raise MissingColumnError(
            f"found no {' or '.join(missing)} column among {format_names(header)}: "
            f"pass its name, as in {missing[0]}='my column'{alternative}"
        )
    state_names = [header[index] for index in columns["state"]]
    next_state_names = [header[index] for index in columns.get("next_state", columns["state"])]
    if len(next_state_names) != len(state_names):
        raise ValueError(
            f"next_state requires a column for each of {format_names(state_names)}, got "
            f"{format_names(next_state_names)}: pass all of them as next_state=, or pass "
            "next_state=False to use the state of each episode's next row"
        )


def resolve_selector(header: Sequence[Hashable], role: str, selector: ColumnSelector) -> list[int]:
    """Return the indices that `selector` names. An exact match precedes a normalised one."""
    # A tuple may itself be a column name, as in a MultiIndex.
    is_sequence = isinstance(selector, list | tuple) and selector not in list(header)
    names = list(selector) if is_sequence and isinstance(selector, Sequence) else [selector]
    if not names or (len(names) > 1 and role not in MULTI_COLUMN_ROLES):
        raise ValueError(f"{role} must name one column, not {selector!r}")
    indices = []
    for name in names:
        matches = [index for index, column in enumerate(header) if column == name] or [
            index
            for index, column in enumerate(header)
            if _normalise_name(column) == _normalise_name(name)
        ]
        if not matches:
            raise MissingColumnError(
                f"{role}={name!r} is not among the columns {format_names(header)}"
            )
        indices.append(_get_unique_match(header, role, matches))
    return indices


def _get_unique_match(header: Sequence[Hashable], role: str, matches: list[int]) -> int:
    if len(matches) > 1:
        candidates = " and ".join(f"{header[index]!r} (column {index + 1})" for index in matches)
        raise ValueError(
            f"{role} is ambiguous between {candidates}: rename one, or select one with {role}="
        )
    return matches[0]


def _normalise_name(name: object) -> str:
    """Remove case, whitespace and punctuation, and spell a trailing apostrophe as "prime"."""
    text = str(name).casefold()
    return re.sub(r"[\W_]", "", re.sub(r"['′]\s*$", "prime", text)) or text


def format_names(names: Sequence[Hashable]) -> str:
    text = ", ".join(map(repr, names))
    return f"[{text}]" if len(text) <= 400 else f"[{text[:400]}...]"
