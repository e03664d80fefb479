"""`compare(output=...)` reuses a saved run if, and only if, its inputs are unchanged."""

import importlib
import math
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from types import ModuleType

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest

import drl_agents as drl
import drl_envs
from drl_agents.experiments import dependencies
from tests.models import build_random_mdp

PREAMBLE = """
import abc, contextlib, dataclasses, enum, functools, re, typing
import gymnasium as gym, numpy as np
from drl_agents import QLearning
"""
# The agent stores `dependency`, so training could use it.
INDIRECT_FACTORY = """
def factory(env, seed):
    agent = QLearning(env, seed=seed)
    agent.dependency = dependency
    return agent
"""
# In each source, VALUE is replaced by a number on which the cache key must depend.
FACTORY_SOURCES = {
    "lambda": "factory = lambda env, seed: QLearning(env, omega=VALUE, seed=seed)",
    "partial": "factory = functools.partial(QLearning, omega=VALUE)",
    "global": "omega = VALUE\nfactory = lambda env, seed: QLearning(env, omega=omega, seed=seed)",
    "subclass": "class A(QLearning):\n  def f(self): return super().learn(VALUE)\nfactory = A",
}
DEPENDENCY_SOURCES = {
    "default": "def dependency(env, omega=VALUE): pass",
    "keyword-default": "def dependency(env, *, omega=VALUE): pass",
    "helper": "def helper(): return VALUE\ndependency = lambda: (helper() for _ in 'ab')",
    "function-attribute": "def dependency(): pass\ndependency.omega = VALUE",
    "class-body": "omega = VALUE\ndef dependency():\n  class A: x = omega",
    "array": "dependency = (lambda x: lambda: x)(np.append(np.zeros(5000), [VALUE, 0, 0, 0, 0]))",
    "property": "class A:\n  @property\n  def x(self): return VALUE\ndependency = A()",
    "cached-property": (
        "class A:\n  @functools.cached_property\n  def x(self): return VALUE\ndependency = A"
    ),
    "classmethod": "class A:\n  @classmethod\n  def x(cls): return VALUE\ndependency = A.x",
    "dataclass-field": "@dataclasses.dataclass\nclass A:\n  x: float = 0\ndependency = A(VALUE)",
    "dataclass-default": (
        "@dataclasses.dataclass(frozen=True, slots=True)\nclass dependency:\n"
        "  y: Undefined\n  x: list = dataclasses.field(default_factory=lambda: [VALUE])"
    ),
    "annotated-class": "class dependency:\n  x: float = VALUE\n  def f(self, y: int) -> int: pass",
    "generic-class": "class dependency[T](abc.ABC):\n  x: T = VALUE",
    "named-tuple": "class A(typing.NamedTuple):\n  x: float\ndependency = A(VALUE)",
    "dynamic-class": "dependency = abc.ABCMeta('A', (), {'x': VALUE})",
    "enum": "class A(enum.Enum):\n  X = VALUE\ndependency = lambda: A.X",
    "lazy-import": "lazy from fractions import Fraction\ndependency = lambda: Fraction(VALUE)",
    "missing-lazy-import": "lazy import not_installed\ndependency = lambda: not_installed.f(VALUE)",
    "cached-function": "@functools.cache\ndef dependency(): return dependency, VALUE",
    "decorated-function": "@contextlib.contextmanager\ndef dependency(): yield VALUE",
    "dict": "dependency = dict(names=set('abcdefg'), x=VALUE, y=re.compile('a'))",
    "set-constant": "dependency = lambda x: x in {'a', 'b', 'c', 'd', VALUE}",
    "list": "sizes = [VALUE]\ndef dependency():\n  sizes.append(0)\n  return sizes",
    "reference-cycle": "dependency = [VALUE]\ndependency.append(dependency)",
    "env": "dependency = gym.make('FrozenLake-v1', max_episode_steps=int(10 * VALUE))",
    "trained-agent": "dependency = QLearning('FrozenLake-v1', seed=0, initial=VALUE).learn(50)",
}
SOURCES = FACTORY_SOURCES | {
    name: source + INDIRECT_FACTORY for name, source in DEPENDENCY_SOURCES.items()
}
TORCH_SOURCES = {
    "tensor": "import torch\ndependency = torch.tensor([0, VALUE])" + INDIRECT_FACTORY,
    "scalar-tensor": "import torch\ndependency = torch.tensor(VALUE).bfloat16()" + INDIRECT_FACTORY,
    "network": (
        "import torch\ndependency = torch.nn.Linear(1, 1, bias=False)\n"
        "torch.nn.init.constant_(dependency.weight, VALUE)" + INDIRECT_FACTORY
    ),
    "dqn": (
        "from stable_baselines3 import DQN\n"
        "factory = functools.partial(DQN, 'MlpPolicy', learning_rate=lambda _: VALUE)"
    ),
    "a2c": (
        "from stable_baselines3 import A2C\n"
        "factory = lambda env, seed: A2C('MlpPolicy', env, gamma=VALUE, seed=seed, device='cpu')"
    ),
    "registered-name": "factory = 'c51:gamma=VALUE'",
}


def define_factory(source, value=0.6):
    """Execute `source` as a script or a notebook would, and return its `factory`."""
    exec(PREAMBLE + source.replace("VALUE", str(value)), namespace := {"__name__": "__main__"})
    return namespace["factory"]


@pytest.fixture
def count_new_runs(tmp_path):
    """Return a function that calls `compare` and returns the number of runs that it trained."""
    known_durations = set()

    def count_runs(factory, env="FrozenLake-v1", seeds=1, **options):
        agents = factory if isinstance(factory, dict) else {"A": factory}
        runs = drl.compare(
            agents, env, 8, seeds, checkpoints=1, output=tmp_path, progress_bar=False, **options
        )
        # A reused run has the duration with which it was saved.
        new_durations = set(runs["seconds"]) - known_durations
        known_durations.update(new_durations)
        return len(new_durations)

    return count_runs


@pytest.mark.parametrize("name", SOURCES | TORCH_SOURCES)
def test_run_is_reused_until_a_value_changes(name, count_new_runs):
    if name in TORCH_SOURCES:
        pytest.importorskip("sb3_contrib")
    source = (SOURCES | TORCH_SOURCES)[name]
    assert count_new_runs(define_factory(source)) == 1
    assert count_new_runs(define_factory(source)) == 0
    if name != "class-body":  # The bytecode of a class statement contains its line number.
        assert count_new_runs(define_factory(f"\n\n# Different line numbers.\n{source}")) == 0
    assert count_new_runs(define_factory(source, 0.7)) == 1


@pytest.mark.parametrize("sources", [SOURCES, TORCH_SOURCES], ids=["numpy", "torch"])
def test_runs_are_reused_across_processes_and_hash_seeds(sources, tmp_path, count_new_runs):
    if sources is TORCH_SOURCES:
        pytest.importorskip("sb3_contrib")
    scripts = {name: PREAMBLE + source.replace("VALUE", "0.6") for name, source in sources.items()}
    script = f"""
from drl_agents import compare
agents = {{}}
for name, source in {scripts!r}.items():
    exec(source, namespace := {{"__name__": "__main__"}})
    agents[name] = namespace["factory"]
compare(agents, "FrozenLake-v1", 8, 1, checkpoints=1, output={str(tmp_path)!r}, progress_bar=False)
"""
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    saved = {path: path.read_bytes() for path in tmp_path.glob("runs/*")}
    # "lambda", "partial" and "global" build equal agents, which share one file.
    assert len(saved) == len(sources) - (2 if sources is SOURCES else 0)
    count_new_runs({name: define_factory(source) for name, source in sources.items()})
    assert {path: path.read_bytes() for path in tmp_path.glob("runs/*")} == saved


@pytest.mark.parametrize("env", ["FrozenLake-v1", "drl_envs:Inventory-v0", "Blackjack-v1"])
def test_only_added_seeds_and_agents_are_trained(env, count_new_runs):
    agents = {"A": "q-learning", "B": "scpe:policy=uniform,v_min=-99,v_max=99"}
    assert count_new_runs(agents, env) == 2
    assert count_new_runs(agents, env, seeds=2) == 2
    assert count_new_runs({"C": "speedy-q-learning"} | agents, env, seeds=2) == 2


def test_runs_of_worker_processes_are_reused(count_new_runs):
    assert count_new_runs(define_factory(SOURCES["subclass"]), seeds=2, n_jobs=2) == 2
    assert count_new_runs(define_factory(SOURCES["subclass"]), seeds=2) == 0


def test_workers_do_not_keep_the_state_of_an_earlier_call(tmp_path, monkeypatch):
    def factory(env, seed):
        return drl.QLearning(env, omega=float(os.environ["OMEGA"]), seed=seed)

    compare = partial(drl.compare, {"A": factory}, build_random_mdp(0), 80, 2, progress_bar=False)
    for omega in ("0.6", "0.9"):
        monkeypatch.setenv("OMEGA", omega)
        runs = compare(n_jobs=2, output=tmp_path)
        np.testing.assert_array_equal(runs["mean_error"], compare()["mean_error"])


USER_MODULE_SOURCES = {
    "import": "import user_module\ndependency = lambda: user_module.get_omega()",
    "from-import": "from user_module import get_omega as dependency",
    "lazy-import": "lazy import user_module\ndependency = lambda: user_module.get_omega()",
    "lazy-from-import": "lazy from user_module import get_omega as dependency",
    "getattr": "import user_module\ndependency = lambda: getattr(user_module, 'OMEGA')",
    "local-import": "def dependency():\n  import user_module\n  return user_module.get_omega()",
    "local-from-import": "def dependency():\n  from user_module import get_omega",
}


@pytest.mark.parametrize("name", USER_MODULE_SOURCES)
def test_reassigned_module_attribute_invalidates_the_run(name, monkeypatch, count_new_runs):
    monkeypatch.setitem(sys.modules, "user_module", module := ModuleType("user_module"))
    exec("def get_omega(): return OMEGA\nOMEGA = 0.5", vars(module))
    factory = define_factory(USER_MODULE_SOURCES[name] + INDIRECT_FACTORY)
    assert count_new_runs(factory) == 1
    assert count_new_runs(factory) == 0
    module.OMEGA = 0.6
    assert count_new_runs(factory) == 1
    assert cloudpickle.list_registry_pickle_by_value() == set()


def test_existing_by_value_registration_is_preserved(monkeypatch, count_new_runs):
    monkeypatch.setitem(sys.modules, "user_module", module := ModuleType("user_module"))
    cloudpickle.register_pickle_by_value(module)
    try:
        count_new_runs("q-learning")
        assert cloudpickle.list_registry_pickle_by_value() == {"user_module"}
    finally:
        cloudpickle.unregister_pickle_by_value(module)


# Builds an agent that evaluates EXPRESSION during training, and not before.
DEFERRED_FACTORY = """
class factory(QLearning):
    def learn_in_stages(self, checkpoints):
        self.value = EXPRESSION
        return super().learn_in_stages(checkpoints)
"""
IMPORTING_FACTORY = DEFERRED_FACTORY.replace(
    "EXPRESSION", "__import__('user_package.settings').settings.OMEGA"
)


def unload_user_package():
    for name in ("user_package", "user_package.settings"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


@pytest.fixture
def user_package(tmp_path, monkeypatch):
    """Return the directory of an importable package with the submodule `settings`."""
    (package := tmp_path / "project" / "user_package").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "settings.py").write_text("OMEGA = 0.6")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    yield package
    unload_user_package()


@pytest.fixture
def count_after_restart(count_new_runs, monkeypatch):
    """Return `count_new_runs`, as if each call were made by a new process."""
    monkeypatch.setattr(dependencies, "PROCESS_START_TIME", math.inf)

    def count_runs(source, **options):
        unload_user_package()
        return count_new_runs(define_factory(source), **options)

    return count_runs


@pytest.mark.parametrize(
    "package_source",
    [
        "def get_omega():\n  from . import settings\n  return settings.OMEGA",
        "def get_omega():\n  from .settings import OMEGA\n  return OMEGA",
        "lazy from .settings import OMEGA\ndef get_omega(): return OMEGA",
    ],
    ids=["relative-module", "relative-attribute", "lazy"],
)
def test_edited_submodule_invalidates_the_run(package_source, user_package, count_after_restart):
    (user_package / "__init__.py").write_text(package_source)
    source = "import user_package" + DEFERRED_FACTORY
    source = source.replace("EXPRESSION", "user_package.get_omega()")
    for omega, expected_count in ((0.6, 1), (0.6, 0), (0.7, 1)):
        (user_package / "settings.py").write_text(f"OMEGA = {omega}")
        assert count_after_restart(source) == expected_count


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_module_first_imported_in_training_is_a_dependency(
    n_jobs, user_package, count_after_restart
):
    assert count_after_restart(IMPORTING_FACTORY, n_jobs=n_jobs) == 1
    (user_package / "never_imported.py").touch()
    assert count_after_restart(IMPORTING_FACTORY, n_jobs=n_jobs) == 0
    assert "user_package" not in sys.modules
    (user_package / "settings.py").write_text("OMEGA = 0.7")
    assert count_after_restart(IMPORTING_FACTORY, n_jobs=n_jobs) == 1


def test_copied_project_is_checked_against_its_own_files(
    user_package, tmp_path, monkeypatch, count_after_restart
):
    assert count_after_restart(IMPORTING_FACTORY) == 1
    copy = shutil.copytree(user_package, tmp_path / "copy" / "user_package")
    monkeypatch.syspath_prepend(copy.parent)
    assert count_after_restart(IMPORTING_FACTORY) == 0
    (copy / "settings.py").write_text("OMEGA = 0.7")
    assert count_after_restart(IMPORTING_FACTORY) == 1


def test_run_with_a_module_edited_after_import_is_reused_until_a_reload(
    user_package, count_new_runs
):
    settings = importlib.import_module("user_package.settings")
    (user_package / "settings.py").write_text("OMEGA = 0.7")
    # The attribute names are strings, so the key does not include the module.
    expression = "getattr(__import__('sys').modules['user_package.settings'], 'OMEGA')"
    factory = define_factory(DEFERRED_FACTORY.replace("EXPRESSION", expression))
    assert count_new_runs(factory) == 1
    assert count_new_runs(factory) == 0
    importlib.reload(settings)
    assert count_new_runs(factory) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="the start time is read from /proc")
def test_run_with_a_module_edited_after_import_is_not_reused_by_the_next_process(user_package):
    script = f"""
import pathlib, sys, user_package.settings
if "--edit" in sys.argv:
    pathlib.Path(user_package.settings.__file__).write_text("OMEGA = 0.7")
from drl_agents import QLearning, compare
{DEFERRED_FACTORY.replace("EXPRESSION", "print(eval('user_package.settings.OMEGA'))")}
compare({{"A": factory}}, "FrozenLake-v1", 8, 1, output="output", progress_bar=False)
"""
    for arguments, expected in ((["--edit"], "0.6"), ([], "0.7"), ([], "")):
        command = [sys.executable, "-c", script, *arguments]
        stdout = subprocess.check_output(command, cwd=user_package.parent, text=True)
        assert stdout.strip() == expected


@pytest.mark.parametrize(
    ("file_name", "contents"),
    [("METADATA", "Name: plugin\nVersion: 2"), ("RECORD", "plugin.py,sha256=new,1")],
    ids=["upgraded", "reinstalled-from-directory"],
)
def test_changed_distribution_invalidates_the_run(
    file_name, contents, tmp_path, monkeypatch, count_new_runs
):
    (directory := tmp_path / "plugin-1.dist-info").mkdir()
    (directory / "METADATA").write_text("Name: plugin\nVersion: 1")
    (directory / "RECORD").write_text("plugin.py,sha256=old,1")
    (directory / "direct_url.json").write_text("{}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "plugin", ModuleType("plugin"))
    monkeypatch.setitem(dependencies._get_distributions_by_package(), "plugin", ["plugin"])
    assert count_new_runs("q-learning") == 1
    assert count_new_runs("q-learning") == 0
    (directory / file_name).write_text(contents)
    assert count_new_runs("q-learning") == 1


def test_factory_state_that_does_not_reach_the_agent_is_ignored(count_new_runs):
    lock, built_seeds = threading.Lock(), []

    def factory(env, seed):
        with lock:
            built_seeds.append(seed)
        return drl.QLearning(env, seed=seed)

    assert count_new_runs(factory) == 1
    assert count_new_runs(factory) == 0


def test_env_modified_after_ezpickle_constructor_invalidates_the_run(count_new_runs):
    source = """
class Env(gym.Env, gym.utils.EzPickle):
    observation_space = action_space = gym.spaces.Discrete(2)
    def __init__(self): gym.utils.EzPickle.__init__(self)
    def reset(self, **_): return 0, {}
    def step(self, action): return 0, self.reward, True, False, {}
def factory():
    env = Env()
    env.reward = VALUE
    return env
"""
    for reward, expected_count in ((0.6, 1), (0.6, 0), (0.7, 1)):
        assert count_new_runs("q-learning", define_factory(source, reward)) == expected_count


@pytest.mark.parametrize("reader", ["factory", "computed-path", "method"])
def test_changed_policy_file_invalidates_the_run(reader, tmp_path, count_new_runs):
    path = tmp_path / "policy.npy"

    class DeferredReader(drl.QLearning):
        def read_policy(self):
            return np.load(path)

    factory = {
        "factory": lambda env, seed: drl.SCPE(env, np.load(path), seed=seed),
        "computed-path": lambda env, seed: drl.SCPE(
            env, np.load(tmp_path / "policy.npy"), seed=seed
        ),
        "method": DeferredReader,
    }[reader]
    for action, expected_count in ((0, 1), (0, 0), (1, 1)):
        np.save(path, np.full(16, action))
        assert count_new_runs(factory) == expected_count


def test_changed_saved_agent_invalidates_the_run(tmp_path, count_new_runs):
    for seed, expected_count in ((0, 1), (1, 1)):
        drl.QLearning("FrozenLake-v1", seed=seed).learn(50).save(tmp_path / "agent")
        assert count_new_runs(f"scpe:policy={tmp_path / 'agent'}") == expected_count
        assert count_new_runs(f"scpe:policy={tmp_path / 'agent'}") == 0


def test_changed_environment_variable_invalidates_the_run(monkeypatch, count_new_runs):
    def factory(env, seed):
        return drl.QLearning(env, omega=float(os.environ["OMEGA"]), seed=seed)

    for omega, expected_count in (("0.6", 1), ("0.6", 0), ("0.7", 1)):
        monkeypatch.setenv("OMEGA", omega)
        assert count_new_runs(factory) == expected_count


def test_changed_env_data_file_invalidates_the_run(tmp_path, count_new_runs):
    def make_env():
        scale = float((tmp_path / "scale.txt").read_text())
        return gym.wrappers.TransformReward(gym.make("Blackjack-v1"), lambda reward: scale * reward)

    for scale, expected_count in (("1", 1), ("1", 0), ("2", 1)):
        (tmp_path / "scale.txt").write_text(scale)
        assert count_new_runs("q-learning", make_env) == expected_count


def test_changed_dependency_version_invalidates_the_run(monkeypatch, count_new_runs):
    assert count_new_runs("q-learning") == 1
    monkeypatch.setattr("scipy.__version__", "99.0")
    assert count_new_runs("q-learning") == 1


def test_changed_library_source_invalidates_the_run(tmp_path):
    for package in (drl, drl_envs):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    script = "import drl_agents as d; d.compare(['q-learning'], 'FrozenLake-v1', 8, 1, output='.')"
    for appended_text, expected_count in (("", 1), ("", 1), ("# Edited.\n", 2)):
        with (tmp_path / "drl_agents/planning/solve.py").open("a") as file:
            file.write(appended_text)
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        assert len(list(tmp_path.glob("runs/*"))) == expected_count


def test_unpicklable_agent_warns_and_is_never_reused(tmp_path, count_new_runs):
    def factory(env, seed):
        agent = drl.QLearning(env, seed=seed)
        agent.lock = threading.Lock()
        return agent

    count_runs = partial(count_new_runs, {"A": factory, "B": drl.QLearning}, build_random_mdp(0))
    for expected_count in (2, 1):
        with pytest.warns(UserWarning, match=r"agents\['A'\].*cannot be resumed.*lock") as caught:
            assert count_runs() == expected_count
        assert [warning.filename for warning in caught] == [__file__]
    assert len(list(tmp_path.glob("runs/*"))) == 1
