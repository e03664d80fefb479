"""SHA-256 digests of Python objects that are equal across processes and hash seeds.

The digest is that of a cloudpickle stream, which is never loaded. Equal objects may occasionally
get different digests, which only costs a cache miss.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, LazyImportType, ModuleType, SimpleNamespace
from typing import Any, ForwardRef, TypeVar

import cloudpickle

from drl_agents.tabular.environment import EnvAdapter
from drl_agents.tabular.progress import TrainingProgress

# A path with one of these suffixes is hashed with the contents of its file.
DATA_SUFFIXES = (".npy", ".npz", ".zip", ".pkl", ".pt", ".csv", ".parquet", ".json", ".yaml")
# A class's line number, docstring and interpreter caches.
IGNORED_CLASS_ATTRIBUTES = {
    *("__firstlineno__", "__doc__"),
    *("__slotnames__", "__annotations_cache__", "__classdictcell__"),
}
SB3_TIMED_CLASSES = (
    ("stable_baselines3.common.base_class", "BaseAlgorithm"),
    ("stable_baselines3.common.monitor", "Monitor"),
    ("stable_baselines3.common.vec_env", "VecMonitor"),
)


def compute_digest(value: object, user_modules: Mapping[str, ModuleType]) -> str:
    """Hash `value`, with `user_modules` pickled by value. Raises whatever pickling raises."""
    pickler = _DigestPickler(user_modules)
    with ExitStack() as stack:
        for name in user_modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(user_modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, user_modules[name])
        pickler.dump(value)
    return pickler.sha256.hexdigest()[:32]


class _DigestPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Streams a canonical pickle into `sha256`."""

    def __init__(self, user_modules: Mapping[str, ModuleType]) -> None:
        self.sha256, self._user_modules = hashlib.sha256(), sorted(user_modules.items())
        super().__init__(SimpleNamespace(write=self.sha256.update))
        # Pickle's memo records which equal strings are one object, which varies between processes.
        self.fast = True
        # This memo replaces it. Holding each object keeps its id from being reused.
        self._visited: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: Any) -> Any:
        """Return the object to pickle in place of `value`, or None to pickle `value` itself."""
        if type(value) is str or isinstance(value, PurePath):
            file_hash = _hash_data_file(str(value))
            return file_hash and (repr(value).encode(), file_hash)
        if value is None or type(value) in (bool, int, float, complex, bytes, tuple):
            return None
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        state = self._get_canonical_state(value)
        return None if state is None else (type(value).__name__, state)

    def _get_canonical_state(self, value: Any) -> Any:
        """Return the state of an object whose pickle is incomplete or not reproducible, or None."""
        match value:
            case set() | frozenset():
                return type(value), sorted(value, key=repr), getattr(value, "__dict__", None)
            case CodeType():
                # cloudpickle does not follow an import statement in a function.
                names = {name.rpartition(".")[2] for name in value.co_names}
                modules = [item for item in self._user_modules if item[0].split(".")[-1] in names]
                code = value.replace(co_filename="", co_firstlineno=1, co_linetable=b"")
                return self.dispatch_table[CodeType](code), modules
            case FunctionType():
                return self._get_function_state(value)
            case type():
                match self.reducer_override(value):
                    case _, (*arguments, _tracking_id, None), (attributes, _), *_:
                        return arguments, _omit_keys(attributes, IGNORED_CLASS_ATTRIBUTES)
                return None
            case TypeVar() | ForwardRef():  # Their pickles have a tracking id or a whole namespace.
                return repr(value)
            case LazyImportType():
                return [_resolve_import(value)]
            case EnvAdapter():  # It pickles its env as bytes, or omits it.
                return value.env
            case TrainingProgress():  # A trained agent's log statistics, which have timestamps.
                return [_omit_keys(episode, {"t"}) for episode in value.recent_episodes]
        if _is_instance(value, "functools", "_lru_cache_wrapper"):  # It is pickled by name.
            return value.__wrapped__
        if _is_instance(value, "torch", "Tensor"):  # Its pickle has the address of its storage.
            data = value.detach().cpu().contiguous().flatten().view(sys.modules["torch"].uint8)
            layout = str((value.dtype, value.shape, value.device, value.requires_grad))
            return type(value), layout, data.numpy(), vars(value)
        if _is_instance(value, "stable_baselines3.common.buffers", "BaseBuffer"):
            # An empty buffer's preallocated arrays may take gigabytes.
            large = {key for key, item in vars(value).items() if getattr(item, "ndim", 0) > 1}
            return None if value.size() else (type(value), _omit_keys(vars(value), large))
        if any(_is_instance(value, module, name) for module, name in SB3_TIMED_CLASSES):
            return type(value), _omit_keys(vars(value), {"t_start", "start_time"})
        return None

    def _get_function_state(self, function: FunctionType) -> Any:
        """Return the state without the script's path, or None if `function` is pickled by name."""
        code, namespace = function.__code__, function.__globals__
        try:
            reduced = self.reducer_override(function)
        except NameError:  # An annotation is defined only under TYPE_CHECKING; the copy has none.
            copy = FunctionType(code, namespace, closure=function.__closure__)
            reduced = self.reducer_override(copy)
        if reduced is NotImplemented:
            return None
        _, _, (_, slots), *_ = reduced
        names = [*slots["__globals__"], *_iterate_class_body_names(code)]
        # Whether a lazy import is already resolved varies between processes.
        slots["__globals__"] = [_resolve_import(namespace.get(name)) for name in names]
        return code, slots, function.__defaults__, function.__kwdefaults__, vars(function)


def _iterate_class_body_names(code: CodeType) -> Iterator[str]:
    """Yield the names in nested class bodies, whose globals cloudpickle omits."""
    if not code.co_flags & inspect.CO_OPTIMIZED:
        yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_class_body_names(constant)


def _resolve_import(value: Any) -> Any:
    """Return the target of a lazy import, None if that is not installed, or else `value`."""
    with suppress(ImportError):
        return value.resolve() if isinstance(value, LazyImportType) else value
    return None


def _omit_keys(mapping: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """`isinstance`, without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _hash_data_file(path: str) -> bytes | None:
    """Return the hash of the data file at `path`, or None if there is none."""
    # Agents are saved and loaded without their .zip suffix.
    file = Path(path if path.endswith(DATA_SUFFIXES) else f"{path}.zip")
    with suppress(OSError, ValueError), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
    return None
