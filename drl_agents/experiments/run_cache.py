"""Finished runs on disk: one JSON file per run, named by its cache key."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from gymnasium.utils import EzPickle

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.experiments.dependencies import (
    Dependencies,
    compute_fingerprint,
    find_user_modules,
    get_library_version,
)
from drl_agents.experiments.digest import compute_digest
from drl_agents.experiments.env_definition import EnvDefinition
from drl_agents.experiments.factories import Factory, build_agent
from drl_agents.experiments.training import RunId, RunResult, annotate_errors
from drl_envs.files import open_atomically


class RunCache:
    """The runs of one comparison, in a directory that may also hold those of others.

    A run's key hashes the new env, the untrained agent, the checkpoints, the seed and this library.
    Its file also lists the code that was loaded when it finished, which must be unchanged too.
    """

    def __init__(
        self,
        output_directory: str | os.PathLike[str],
        factories: Mapping[str, Factory],
        env_definition: EnvDefinition,
        checkpoints: Sequence[int],
        seeds: Sequence[int],
    ) -> None:
        self._directory = Path(output_directory) / "runs"
        self._paths: dict[RunId, Path] = {}
        self._get_fingerprint = cache(compute_fingerprint)
        shared_inputs = [get_library_version(), list(checkpoints), env_definition.mdp]
        digest_errors: dict[str, Exception] = {}
        # Every key is computed before training, which may modify what the agents refer to.
        for name, seed in [(name, seed) for seed in seeds for name in factories]:
            with (
                warnings.catch_warnings(action="ignore"),
                annotate_errors((name, seed)),
                env_definition.open_env() as env,
            ):
                agent = build_agent(factories[name], env, seed)
                inputs = [*shared_inputs, seed, env, agent]
                if isinstance(getattr(env, "unwrapped", None), EzPickle):
                    # Its pickle has only its constructor's arguments, and no later changes.
                    inputs.append(env_definition.make_env)
                try:
                    key = compute_digest(inputs, find_user_modules())
                    self._paths[name, seed] = self._directory / f"{key}-seed{seed}.json"
                except Exception as error:  # A user's __reduce__ may raise any exception.
                    digest_errors[name] = error
        self._directory.mkdir(parents=True, exist_ok=True)
        for name, cause in digest_errors.items():
            warnings.warn(
                f"the runs of agents[{name!r}] are not saved in output and cannot be resumed, "
                f"because the agent or env cannot be hashed: {cause}",
                stacklevel=4,
            )

    def load_run(self, run_id: RunId) -> RunResult | None:
        """Return the saved run, or None if it is missing, corrupt or has a changed dependency."""
        try:
            fields = json.loads(self._paths[run_id].read_bytes())
            dependencies = dict(fields["dependencies"])
            result = RunResult(**fields["result"])
            start = fields["result"]["start_distribution"]
            result.start_distribution = start and ReturnDistribution(*start)
        except FileNotFoundError, KeyError, TypeError, ValueError:
            return None
        for key, fingerprint in dependencies.items():
            if fingerprint is None or fingerprint != self._get_fingerprint(key):
                return None
        return result

    def save_run(self, run_id: RunId, result: RunResult, dependencies: Dependencies) -> None:
        """Write the run atomically, if it has a key."""
        if run_id not in self._paths:
            return
        start = result.start_distribution
        arrays = start and [start.atoms.tolist(), start.probabilities.tolist()]
        fields = vars(result) | {"start_distribution": arrays}
        with open_atomically(self._paths[run_id]) as file:
            file.write(json.dumps({"result": fields, "dependencies": dependencies}).encode())
