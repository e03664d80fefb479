"""Metadata, wheels and public API of the suite and of its two separately installable packages."""

import importlib
import importlib.util
import inspect
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from typing import is_protocol

import pytest

import drl_agents
import drl_envs

ROOT = Path(__file__).parents[1]
SUITE, ENVS, AGENTS = (
    tomllib.loads((ROOT / directory / "pyproject.toml").read_text())["project"]
    for directory in (".", "drl_envs", "drl_agents")
)
# Only the library constructs these, so they document attributes instead of parameters.
RESULT_CLASS_NAMES = {"EstimatedMDP", "Evaluation", "RiskPolicy", "RiskReport", "Solution"}
PUBLIC_MODULES = [drl_envs, drl_agents]
if importlib.util.find_spec("sb3_contrib"):
    PUBLIC_MODULES.append(importlib.import_module("drl_agents.deep"))
parametrize_public_name = pytest.mark.parametrize(
    ("module", "name"),
    [
        pytest.param(module, name, id=f"{module.__name__}.{name}")
        for module in PUBLIC_MODULES
        for name in module.__all__
    ],
)


def has_parameters_section(docstring):
    return re.search(r"^\s*Parameters\n\s*-{10}$", docstring or "", re.M) is not None


def has_arguments(function):
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # An exception class with the built-in constructor has no signature.
        return False
    return bool(parameters.keys() - {"self"})


def is_defined_here(cls):
    return cls.__module__.partition(".")[0] in ("drl_envs", "drl_agents")


def list_public_methods(cls):
    """Return the public methods of `cls` by name, except those of third-party base classes."""
    third_party_bases = [base for base in cls.__mro__ if not is_defined_here(base)]
    return {
        name: method
        for name, method in inspect.getmembers(cls, callable)
        if not (name.startswith("_") or inspect.isclass(method))
        and not any(hasattr(base, name) for base in third_party_bases)
    }


def test_pyproject_files_are_consistent():
    for key in ("version", "requires-python"):
        assert SUITE[key] == ENVS[key] == AGENTS[key]
    assert AGENTS["dependencies"] == [f"drl-envs=={ENVS['version']}", *SUITE["dependencies"]]
    assert set(ENVS["dependencies"]) < set(SUITE["dependencies"])
    assert AGENTS["optional-dependencies"].items() <= SUITE["optional-dependencies"].items()
    for key in ("scripts", "entry-points"):
        assert AGENTS[key] == SUITE[key]


@pytest.mark.parametrize(("package", "project"), [(drl_envs, ENVS), (drl_agents, AGENTS)])
def test_version_attribute_equals_pyproject_version(package, project):
    assert package.__version__ == project["version"]


@pytest.mark.parametrize(
    ("directory", "packages"),
    [(".", ["drl_envs", "drl_agents"]), ("drl_envs", ["drl_envs"]), ("drl_agents", ["drl_agents"])],
)
def test_wheel_built_from_sdist_contains_exactly_its_packages(directory, packages, tmp_path):
    def build_archive(target, source):
        command = [
            sys.executable,
            "-m",
            "hatchling",
            "build",
            "-t",
            target,
            "-d",
            tmp_path / target,
        ]
        subprocess.run(command, cwd=source, check=True, capture_output=True)
        return next((tmp_path / target).iterdir())

    shutil.unpack_archive(
        build_archive("sdist", ROOT / directory), tmp_path / "source", filter="data"
    )
    with zipfile.ZipFile(build_archive("wheel", next((tmp_path / "source").iterdir()))) as wheel:
        wheel_files = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert wheel_files == {
        path.relative_to(ROOT).as_posix()
        for package in packages
        for path in (ROOT / package).rglob("*")
        if path.suffix in (".py", ".typed")
    }


@parametrize_public_name
def test_public_name_loads_and_documents_its_parameters(module, name):
    public_object = getattr(module, name)
    assert public_object.__doc__
    if name in RESULT_CLASS_NAMES:
        assert "Attributes\n" in public_object.__doc__
    elif (
        callable(public_object) and not is_protocol(public_object) and has_arguments(public_object)
    ):
        assert has_parameters_section(public_object.__doc__)


@parametrize_public_name
def test_public_methods_document_their_parameters(module, name):
    public_object = getattr(module, name)
    methods = list_public_methods(public_object) if inspect.isclass(public_object) else {}
    undocumented = [
        method_name
        for method_name, method in methods.items()
        if has_arguments(method) and not has_parameters_section(inspect.getdoc(method))
    ]
    assert undocumented == []
