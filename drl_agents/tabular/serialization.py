"""Saved agents: a zip of one JSON header and plain NumPy arrays, with no pickle."""

import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from drl_agents.core.rules.step_sizes import HorizonStepSizes
from drl_agents.core.support import check_atoms
from drl_agents.estimation.empirical_model import CountedModel
from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.learners.statistics import TransitionBatch
from drl_agents.tabular.task import Task
from drl_envs.checks import check_finite, check_flags, check_indices
from drl_envs.files import open_atomically

FORMAT_NAME, FORMAT_VERSION, HEADER_NAME = "drl-agents", 3, "header.json"
# The members whose names differ from "component/attribute".
MEMBER_NAMES = frozendict(
    {
        "learner/behaviour_values": "learner/guide",
        "learner/is_learned": "learner/known",
        "learner/samples_at_last_round": "learner/last_round",
        "learner/exit_actions": "learner/escapes",
        "statistics/sample_count": "experience/samples",
        "statistics/visits": "experience/visits",
        "statistics/action_mask": "experience/action_mask",
        "statistics/starts": "experience/starts",
        "support/atoms": "grid/atoms",
        "support/samples_at_last_fit": "grid/checked_at",
        "support/lowest_reward": "grid/lowest_reward",
        "support/highest_reward": "grid/highest_reward",
        "rule/share_at_last_decay": "rule/faded_to",
        "rule/next_halving_sweep": "rule/fades_at",
        **{f"pending/{name}": f"backlog/{name}" for name in TransitionBatch._fields},
    }
)

# Those that a TD table lacks if it was learned with the paper's step sizes.
STEP_SIZE_COMPONENTS = ("steps/", "buffer/")

type FileOrPath = str | os.PathLike[str] | BinaryIO
type Arrays = dict[str, NDArray[Any]]


def write_archive(path: FileOrPath, header: Mapping[str, Any], arrays: Arrays) -> None:
    """Write to an open file, or atomically to a path, which gets ``.zip`` if it has no suffix."""
    if isinstance(path, str | os.PathLike):
        with open_atomically(path if Path(path).suffix else f"{Path(path)}.zip") as file:
            write_archive(file, header, arrays)
        return
    with zipfile.ZipFile(path, "w") as archive:
        header = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **header}
        archive.writestr(HEADER_NAME, json.dumps(header))
        for key, array in arrays.items():
            with archive.open(f"{MEMBER_NAMES.get(key, key)}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_archive(path: FileOrPath) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays, or raise a ValueError that names the file's defect."""
    if isinstance(path, str | os.PathLike):
        if not Path(path).is_file() and Path(f"{Path(path)}.zip").is_file():
            path = f"{Path(path)}.zip"
        with Path(path).open("rb") as file:
            return read_archive(file)
    header, arrays = None, {}
    keys = {member_name: key for key, member_name in MEMBER_NAMES.items()}
    try:
        with zipfile.ZipFile(path) as archive:
            if HEADER_NAME in archive.namelist():
                header = json.loads(archive.read(HEADER_NAME))
            if (_get_version(header) or math.inf) <= FORMAT_VERSION:
                if (damaged_name := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"{damaged_name} fails its checksum")
                for file_name in set(archive.namelist()) - {HEADER_NAME}:
                    with archive.open(file_name) as member:
                        name = file_name.removesuffix(".npy")
                        arrays[keys.get(name, name)] = np.lib.format.read_array(member)
    # Damage can raise nearly any error of zipfile, its decompressors, json or NumPy.
    except Exception as error:
        raise ValueError(f"it is truncated, damaged or not a saved agent ({error})") from error
    if header is None or (version := _get_version(header)) is None:
        raise ValueError(
            "it is not a saved tabular agent (deep agents load through their own class)"
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, newer than this release's {FORMAT_VERSION}: "
            "upgrade drl-agents to read it"
        )
    return header, _migrate_version_1(arrays) if version == 1 else arrays


def _migrate_version_1(arrays: Arrays) -> Arrays:
    """Add the members that version 2 introduced, with the values of a new agent."""
    defaults = {"statistics/truncation_step": np.asarray(0)}
    if "rule/omega" in arrays:
        defaults["learner/unknown_return"] = np.asarray(0.0)
        defaults["learner/samples_at_last_model"] = np.asarray(0)
    return defaults | arrays


@contextmanager
def translate_load_errors(source: object) -> Iterator[None]:
    """Raise every error that invalid contents cause as a ValueError that names `source`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load {source}: {cause}") from error


def export_learner(learner: Learner) -> Arrays:
    """Return the learner's state, under the keys "component/attribute". Nothing is copied."""
    learner.prepare_export()
    arrays = {key: np.asarray(getattr(owner, name)) for key, owner, name in iterate_state(learner)}
    if learner.support is not None:
        arrays["support/atoms"] = learner.support.atoms
    if (counts := learner.statistics.counts) is not None:
        arrays |= name_component(counts.export_arrays(), "counts")
    return arrays


def restore_learner(learner: Learner, arrays: Arrays) -> None:
    """Set a new learner's state. Each array must match the shape and kind of its initial value."""
    if learner.support is not None:
        learner.support.atoms = check_atoms(arrays["support/atoms"])
    learner.initialise_tables()
    for key, owner, name in iterate_state(learner):
        if key.startswith(STEP_SIZE_COMPONENTS) and not select_component(arrays, "steps"):
            if isinstance(owner, HorizonStepSizes):
                owner.resume_visits(learner.statistics.visits.ravel())
            continue
        expected, saved = np.asarray(getattr(owner, name)), arrays[key]
        if (saved.shape, saved.dtype.kind) != (expected.shape, expected.dtype.kind):
            raise ValueError(
                f"{key} is {saved.dtype}{list(saved.shape)}, "
                f"not {expected.dtype}{list(expected.shape)}"
            )
        if not np.isfinite(saved).all():
            raise ValueError(f"{key} holds numbers that are not finite")
        setattr(owner, name, saved if saved.ndim else saved.item())
    counts = select_component(arrays, "counts")
    # In version 1, scalar Q-learning counted no outcomes.
    if learner.statistics.counts is not None and (counts or learner.table_kind != "scalar"):
        learner.statistics.counts = CountedModel.from_arrays(
            *learner.task.shape, counts, learner.is_generative
        )


def select_component(arrays: Arrays, component: str) -> Arrays:
    """Return the arrays under the keys "component/name", by name."""
    prefix = f"{component}/"
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def name_component(arrays: Mapping[str, Any], component: str) -> Arrays:
    """Return `arrays` under the keys "component/name"."""
    return {f"{component}/{name}": np.asarray(array) for name, array in arrays.items()}


def export_batch(batch: TransitionBatch | None) -> Arrays:
    return {} if batch is None else name_component(batch._asdict(), "pending")


def restore_batch(arrays: Arrays, task: Task) -> TransitionBatch | None:
    """Return the transitions that `export_batch` wrote, if any."""
    if "pending/pairs" not in arrays:
        return None
    pairs, next_states, rewards, terminated, starts = (
        arrays[f"pending/{name}"].ravel() for name in TransitionBatch._fields
    )
    return TransitionBatch(
        check_indices("pairs", pairs, task.n_states * task.n_actions),
        check_indices("next_states", next_states.reshape(pairs.shape), task.n_states),
        check_finite("rewards", rewards.reshape(pairs.shape)),
        check_flags("terminated", terminated, pairs.shape),
        check_indices("starts", starts, task.n_states),
    )


def iterate_state(learner: Learner) -> Iterator[tuple[str, Any, str]]:
    """Yield the key, the owner and the name of each attribute of the learner's state."""
    for prefix, component in learner.get_components().items():
        for name in component.state_names:
            yield f"{prefix}/{name}", component, name


def _get_version(header: object) -> int | None:
    match header:
        case {"format": "drl-agents", "version": int(version)} if version >= 1:
            return version
    return None
