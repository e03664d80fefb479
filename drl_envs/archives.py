"""Saved models and policies: a compressed NumPy archive with a JSON header, and no pickle."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drl_envs.files import open_atomically

type Arrays = dict[str, NDArray[Any]]


class WrongFormatError(ValueError):
    """The file is an intact archive of another kind."""


@dataclass(frozen=True)
class ArchiveFormat:
    """A kind of file, which `package` writes in `version` and reads in all versions up to that."""

    package: str
    kind: str
    version: int

    @property
    def name(self) -> str:
        return f"{self.package}-{self.kind}"

    def write_file(
        self, path: str | os.PathLike[str], header: Mapping[str, Any], arrays: Arrays
    ) -> None:
        """Replace `path` atomically."""
        text = json.dumps({"format": self.name, "version": self.version, **header})
        with open_atomically(path) as file:
            np.savez_compressed(file, allow_pickle=False, header=np.array(text), **arrays)

    def read_file[T](
        self, path: str | os.PathLike[str], build: Callable[[dict[str, Any], Arrays], T]
    ) -> T:
        """Return ``build(header, arrays)``, or raise a ValueError that names the file's defect."""
        header, arrays = self._read_members(path)
        if not isinstance(header, dict) or header.get("format") != self.name:
            raise WrongFormatError(
                f"cannot load {path}: it is not a saved {self.kind} (models load through "
                "FiniteMDP.load, policies through load_policy, and agents through their class)"
            )
        if (version := header.get("version")) not in range(1, self.version + 1):
            raise ValueError(
                f"cannot load {path}: it has format version {version}, but this release reads "
                f"up to version {self.version}; upgrade {self.package}"
            )
        try:
            return build(header, arrays)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot load {path}: {cause}") from error

    def _read_members(self, path: str | os.PathLike[str]) -> tuple[Any, Arrays]:
        with Path(path).open("rb") as file:
            try:
                with np.lib.npyio.NpzFile(file) as archive:
                    assert archive.zip is not None
                    if (name := archive.zip.testzip()) is not None:
                        raise ValueError(f"{name} fails its checksum")
                    arrays = dict(archive) if "header" in archive else {"header": np.array("null")}
                return json.loads(arrays.pop("header").item()), arrays
            # Damage can raise nearly any error of zipfile, its decompressors, json or NumPy.
            except Exception as error:
                raise ValueError(
                    f"cannot load {path}: it is truncated, damaged or not a saved {self.kind} "
                    f"({error})"
                ) from error
