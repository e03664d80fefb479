"""Code blocks in the README and docs run, every link resolves, and env ids are prefixed."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import drl_envs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - {ROOT / "docs/index.md"})]
parametrize_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
OPTIONAL_MODULES = {
    "stable_baselines3": "stable_baselines3",
    "drl_agents.deep": "sb3_contrib",
    "dask": "distributed",
}
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
ENV_NAMES = [
    spec.name
    for spec in gym.registry.values()
    if str(spec.entry_point).startswith(f"{drl_envs.__name__}:")
]
UNPREFIXED_MAKE_CALL = re.compile(
    rf"""\b(?:make|make_vec|make_vec_env)\(\s*(?:\w+\s*=\s*)?["'](?:{"|".join(ENV_NAMES)})\b"""
)
# Arguments that shorten the two commands of the README, which run at full size there.
SHORTENING_ARGUMENTS = {
    ".venv/bin/drl-agents compare FrozenLake-v1": " --seeds 2 --timesteps 10000 --checkpoints 4",
    ".venv/bin/python examples/compare_agents.py": " --seeds 2 --sweeps 200",
}


def parse_command(line):
    """Return the interpreter's arguments for a command, or None for installs and benchmarks."""
    match shlex.split(line + SHORTENING_ARGUMENTS.get(line, ""), comments=True):
        case ["drl-agents" | ".venv/bin/drl-agents", *arguments]:
            return ["-m", "drl_agents.cli", *arguments]
        case ["python" | ".venv/bin/python", script, *arguments] if script.startswith("examples/"):
            return [ROOT / script, *arguments]
    return None


@parametrize_page
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        assert language in ("python", "bash", "console", "text", "toml")
        if language == "python":
            for name, module in OPTIONAL_MODULES.items():
                if name in code:
                    pytest.importorskip(module)
            exec(compile(code, f"a block of {page.name}", "exec"), namespace)
        elif language == "bash":
            for line in code.replace("\\\n", " ").replace(" && ", "\n").splitlines():
                if arguments := parse_command(line):
                    process = subprocess.run(
                        [sys.executable, *arguments], capture_output=True, text=True
                    )
                    assert process.returncode == 0, f"{line}\n{process.stderr}"


@parametrize_page
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", [*PAGES, *EXAMPLES], ids=lambda path: path.name)
def test_make_calls_use_the_drl_envs_prefix(path):
    """An id without the prefix resolves only if something has already imported drl_envs."""
    assert UNPREFIXED_MAKE_CALL.findall(path.read_text()) == []


@pytest.mark.parametrize(
    ("code", "is_unprefixed"),
    [
        ('gym.make("Inventory-v0")', True),
        ("gym.make_vec(\n    'NoisyGrid-v0', 8)", True),
        ('make_vec_env(env_id="CombinationLock-v0")', True),
        ('gym.make("drl_envs:Inventory-v0")', False),
        ('gym.make("FrozenLake-v1")', False),
    ],
)
def test_pattern_matches_only_unprefixed_ids_of_our_envs(code, is_unprefixed):
    assert bool(UNPREFIXED_MAKE_CALL.search(code)) == is_unprefixed


def test_readme_links_every_page_and_shows_the_ci_test_command():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert (ROOT / ".ci" / "run").read_text().splitlines()[-1] in readme
