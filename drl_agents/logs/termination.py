"""Deciding whether each episode's last row is a termination or a truncation."""

from typing import Literal

import numpy as np

from drl_envs.arrays import Bools, Ints

type LastRow = Literal["ending", "cut-off", "time-limit"] | None

# The distinction does not matter if the mean discount at the ends of episodes is below this.
NEGLIGIBLE_DISCOUNT = 0.01
# The number of episodes that must stop at one length to indicate a time limit.
MIN_TIME_LIMIT_EPISODES = 3
LAST_ROW_OPTIONS = (
    'pass last_row="ending" if nothing follows an episode\'s last row, last_row="cut-off" if the '
    'process continued unobserved, or last_row="time-limit" if only the longest episodes were cut '
    "off; or add a terminated column"
)


def resolve_terminations(
    flags: dict[str, Bools],
    is_last: Bools,
    pairs: Ints,
    states: Ints,
    next_states: Ints | None,
    last_row: LastRow,
    gamma: float,
    notes: list[str],
) -> Bools:
    """Flag the rows that terminate an episode, from the `flags` by role or else from `last_row`.

    All arrays have shape (rows,). Raise ValueError if neither decides it and the result matters.
    """
    if last_row == "ending":
        return is_last
    if "terminated" in flags:
        return flags["terminated"]
    if "truncated" in flags and ("done" in flags or last_row != "cut-off"):
        return flags.get("done", is_last) & ~flags["truncated"]
    terminated = np.zeros_like(is_last)
    if last_row == "cut-off":
        return terminated

    last_rows = np.flatnonzero(is_last)
    lengths = np.diff(last_rows, prepend=-1)
    is_longest = lengths == lengths.max()
    is_absorbed = np.zeros(last_rows.size, np.bool_)
    if next_states is not None:
        has_no_action = np.bincount(states, minlength=next_states.max() + 1) == 0
        is_absorbed = has_no_action[next_states[last_rows]] & (next_states[last_rows] >= 0)
    is_done = flags.get("done", is_last)[last_rows]
    if last_row == "time-limit":
        terminated[last_rows] = is_done & ~is_longest
        if next_states is not None:
            # An episode may terminate at the limit, in a state where shorter ones terminate.
            ends = next_states[last_rows]
            terminated[last_rows] |= is_absorbed & np.isin(ends, ends[~is_longest])
    elif "done" in flags:
        terminated = flags["done"]
        keys = pairs if next_states is None else next_states + 1
        if _indicates_time_limit(keys, last_rows[is_done], is_longest[is_done], is_last):
            if gamma ** lengths.max() * is_longest.mean() >= NEGLIGIBLE_DISCOUNT:
                raise ValueError(
                    f"the done column does not distinguish termination from truncation, and "
                    f"{is_longest.sum():,} episodes stop at step {lengths.max():,} where others "
                    f"continue: {LAST_ROW_OPTIONS}"
                )
            terminated = terminated.copy()
            terminated[last_rows[is_longest]] = False
    elif is_absorbed.all():
        terminated = is_last
        notes.append("Every episode ends in a state that has no row: those states are terminal.")
    elif (gamma**lengths).mean() < NEGLIGIBLE_DISCOUNT or not gamma:
        terminated[last_rows] = is_absorbed
        notes.append(
            f"No column distinguishes termination from truncation, but at gamma={gamma:g} the "
            "episodes are too long for that to matter."
        )
    else:
        raise ValueError(
            "no column distinguishes termination from truncation, and the return depends on it: "
            f"{LAST_ROW_OPTIONS}"
        )
    return terminated


def _indicates_time_limit(keys: Ints, done_rows: Ints, is_longest: Bools, is_last: Bools) -> bool:
    """Return whether most of the longest episodes stop where others continue but never end.

    `keys` (rows,) identifies each row's next state, or else its pair.
    """
    if is_longest.all():
        return False
    continues = np.zeros(int(keys.max()) + 1, np.bool_)
    continues[keys[~is_last]] = True
    continues[keys[done_rows[~is_longest]]] = False
    count = np.count_nonzero(continues[keys[done_rows[is_longest]]])
    return bool(count >= MIN_TIME_LIMIT_EPISODES and 2 * count > is_longest.sum())
