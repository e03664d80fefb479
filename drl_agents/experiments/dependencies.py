"""Fingerprints of the code that a process has loaded, like a build tool's dependency file."""

import hashlib
import os
import re
import site
import sys
import sysconfig
import time
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from uuid import uuid4

PROJECT_PACKAGES = ("drl_agents", "drl_envs")
LIBRARY_DIRECTORIES = tuple(
    f"{directory}{os.sep}"
    for directory in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *(path for path in site.getsitepackages() if path != sys.prefix),
    )
)

# Maps "module NAME" and "distribution NAME" to the result of `compute_fingerprint`.
type Dependencies = dict[str, str | None]


def _read_process_start_time() -> float:
    """Return the Unix time at which this process started on Linux, and elsewhere the time now."""
    if sys.platform == "linux":
        with suppress(OSError):
            start_ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
            boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
            # Rounding up accepts a file saved just before the start. No import is that early.
            return boot_time + (start_ticks + 1) / os.sysconf("SC_CLK_TCK")
    return time.time()


PROCESS_START_TIME = _read_process_start_time()
# Each import or reload creates a spec. Holding it keeps its id from being reused.
_import_ids: dict[int, tuple[str, ModuleSpec]] = {}
_get_distributions_by_package = cache(metadata.packages_distributions)


def record_dependencies() -> Dependencies:
    """Fingerprint the loaded distributions, and the loaded modules that are not installed."""
    packages = {name.partition(".")[0] for name in sys.modules.copy()}
    distributions = _get_distributions_by_package()
    keys = {f"distribution {name}" for each in packages for name in distributions.get(each, ())}
    dependencies = {key: _get_loaded_fingerprint(key) for key in sorted(keys)}
    keys = {f"module {name}" for name, module in _find_local_modules().items() if module.__spec__}
    return dependencies | {key: compute_fingerprint(key) for key in sorted(keys)}


@cache
def _get_loaded_fingerprint(key: str) -> str | None:
    """A process keeps the distribution that it loaded, and reading the metadata is slow."""
    return compute_fingerprint(key)


def compute_fingerprint(key: str) -> str | None:
    """Return a distribution's version or a module's content hash, or None if it is not found."""
    kind, _, name = key.partition(" ")
    with suppress(ImportError, OSError, ValueError):
        return _hash_module(name) if kind == "module" else _read_distribution_version(name)
    return None


def find_user_modules() -> dict[str, ModuleType]:
    """Return the loaded modules that are neither installed nor part of this library."""
    modules = _find_local_modules().items()
    return {name: module for name, module in modules if name.split(".")[0] not in PROJECT_PACKAGES}


def get_library_version() -> list[str]:
    """Return a hash of this library's source, and the versions of Python and core dependencies."""
    versions = [import_module(name).__version__ for name in ("numpy", "scipy", "gymnasium")]
    return [_hash_library_source(), sys.version, *versions]


@cache
def _hash_library_source() -> str:
    directories = (Path(import_module(name).__path__[0]) for name in PROJECT_PACKAGES)
    paths = [*sorted(directory.rglob("*.py")) for directory in directories]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _find_local_modules() -> dict[str, ModuleType]:
    """Return the loaded modules other than `__main__`, the standard library and installed ones."""
    modules = {}
    for name, module in sys.modules.copy().items():
        if isinstance(module, ModuleType) and name not in ("__main__", "__mp_main__"):
            # Ordinary attribute access would execute a module of importlib's LazyLoader.
            namespace = object.__getattribute__(module, "__dict__")
            if spec := namespace.get("__spec__"):
                is_local = spec.has_location and not spec.origin.startswith(LIBRARY_DIRECTORIES)
            else:  # It was created at run time. C extensions create submodules in this way.
                is_local = "." not in name
            if is_local and namespace.get("__name__") == name:
                modules[name] = module
    return modules


def _hash_module(name: str) -> str | None:
    """Hash the file that `import name` uses, so that a copy of a project checks its own files."""
    spec = _find_module_spec(name)
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin)
    contents, status = path.read_bytes(), path.stat()
    fingerprint = hashlib.sha256(contents).hexdigest()
    if name in sys.modules and max(status.st_mtime, status.st_ctime) > PROCESS_START_TIME:
        # The file may differ from the code that was imported, so only this import can match.
        fingerprint += _import_ids.setdefault(id(spec), (uuid4().hex, spec))[0]
    return fingerprint


def _find_module_spec(name: str) -> ModuleSpec | None:
    """`find_spec`, without importing the parent packages."""
    parent_name, _, child_name = name.rpartition(".")
    if name in sys.modules or not parent_name:
        return find_spec(name)
    parent = _find_module_spec(parent_name)
    return parent and PathFinder.find_spec(child_name, [*(parent.submodule_search_locations or ())])


def _read_distribution_version(name: str) -> str:
    distribution = metadata.distribution(name)
    if distribution.read_text("direct_url.json") is None:
        return distribution.version
    # A package from a directory or a repository may be reinstalled with the same version.
    sources = sorted(re.findall(r"^.+\.py,sha256=.+", distribution.read_text("RECORD") or "", re.M))
    return f"{distribution.version} {hashlib.sha256(repr(sources).encode()).hexdigest()}"
