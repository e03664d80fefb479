"""Atomic saving, checked loading, and copying of an SB3 algorithm."""

import inspect
import io
import pickle
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from gymnasium.utils import EzPickle
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data, open_path
from stable_baselines3.common.type_aliases import GymEnv

from drl_agents.pickling import serialize_env, serialize_object
from drl_envs.files import open_atomically

type Archive = str | Path | io.BufferedIOBase
# What `zipfile` raises for a damaged header or stream.
ARCHIVE_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError


class PersistentAlgorithm(BaseAlgorithm):
    """An SB3 algorithm whose files are written atomically and verified, and which can be pickled.

    A copy includes the replay buffer and the env, but not the logger. An env that cannot be pickled
    is omitted with a warning.
    """

    # The policy options that `load` may change, because the saved weights do not depend on them.
    adjustable_options: ClassVar[frozenset[str]] = frozenset()
    # The attributes that `load` may not change.
    fixed_attributes: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def _get_policy_options(cls) -> Iterable[str]:
        """Return the names of the constructor's keywords that are stored in `policy_kwargs`."""
        return ()

    def save(
        self,
        path: Archive,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save the model as an SB3 archive. A failed save leaves an existing file unchanged.

        Parameters
        ----------
        path : str, Path or binary file
            The destination. A path without a suffix gets ``.zip``.
        exclude : iterable of str, optional
            Attributes to omit, in addition to SB3's defaults such as the env and replay buffer.
        include : iterable of str, optional
            Attributes to save although they are omitted by default.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        if not isinstance(path, str | Path):
            super().save(path, exclude, include)
            return
        with open_atomically(path if Path(path).suffix else f"{path}.zip") as file:
            super().save(cast(io.BufferedIOBase, file), exclude, include)

    @classmethod
    def load(
        cls,
        path: Archive,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a saved model. The archive contains pickles, so it must come from a trusted source.

        Parameters
        ----------
        path : str, Path or binary file
            The archive. The suffix ``.zip`` is optional.
        env : gymnasium.Env or VecEnv, optional
            The env on which to continue training.
        device, custom_objects, print_system_info, force_reset
            As in SB3.
        **kwargs
            Arguments of the constructor, which replace the saved ones.

        Returns
        -------
        Self

        Raises
        ------
        ValueError
            If the archive is damaged, or a keyword changes something that the weights depend on.
        TypeError
            If a keyword is unknown.
        """
        archive, data = _read_archive(path)
        if kwargs:
            saved = json_to_data(data, custom_objects)
            policy_kwargs = cls._apply_policy_options(saved, kwargs)
            custom_objects = (custom_objects or {}) | {"policy_kwargs": policy_kwargs}
        return super().load(
            archive, env, device, custom_objects, print_system_info, force_reset, **kwargs
        )

    @classmethod
    def _apply_policy_options(cls, saved: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Check the keywords of `load`, and move the policy's into a copy of `policy_kwargs`."""
        parameters = inspect.signature(cls).parameters
        policy_kwargs: dict[str, Any] = saved["policy_kwargs"]
        options = set(cls._get_policy_options())
        for name, value in kwargs.items():
            if name not in parameters.keys() | saved.keys() | options:
                raise TypeError(f"{cls.__name__}.load() got an unexpected keyword {name!r}")
            if name in options - cls.adjustable_options | cls.fixed_attributes:
                default = getattr(parameters.get(name), "default", None)
                saved_value = (policy_kwargs if name in options else saved).get(name, default)
                if value != saved_value:
                    raise ValueError(
                        f"cannot load with {name}={value!r}: the weights were trained with "
                        f"{name}={saved_value!r}; create a new {cls.__name__} to change it"
                    )
        return policy_kwargs | {name: kwargs.pop(name) for name in options & kwargs.keys()}

    def set_parameters(
        self,
        load_path_or_dict: Any,
        exact_match: bool = True,
        device: torch.device | str = "auto",
    ) -> None:
        source: Any = load_path_or_dict
        if not isinstance(source, dict):
            source, _ = _read_archive(source)
        super().set_parameters(source, exact_match, device)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_custom_logger": False}
        # The logger holds open streams; `learn` creates a new one.
        state.pop("_logger", None)
        # Schedules are often lambdas.
        names = state.keys() & {"learning_rate", "lr_schedule"}
        schedules = serialize_object({name: state.pop(name) for name in names})
        envs = serialize_env((state.pop("env"), state.pop("_vec_normalize_env")))
        return {"attributes": state, "schedules": schedules, "envs": envs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"] | pickle.loads(state["schedules"]))
        self.env, self._vec_normalize_env = pickle.loads(state["envs"]) or (None, None)
        # An EzPickle env is rebuilt from its constructor arguments, so it needs a reset.
        if self.env and any(isinstance(env, EzPickle) for env in self.env.get_attr("unwrapped")):
            self._last_obs = None


def _read_archive(path: Archive) -> tuple[io.BytesIO, str]:
    """Return an archive whose checksums are correct, and the JSON of its attributes.

    SB3 seeks within the weights' files, which makes `zipfile` skip their CRC.
    """
    file = open_path(path, "r", suffix="zip")
    try:
        file.seek(0)
        contents = io.BytesIO(file.read())
    finally:
        if file is not path:
            file.close()
    try:
        with zipfile.ZipFile(contents) as archive:
            if (member := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{member} does not match its CRC")
            return contents, archive.read("data").decode()
    except ARCHIVE_ERRORS as error:
        raise ValueError(f"{path} is damaged, or is not a saved model: {error}") from error
