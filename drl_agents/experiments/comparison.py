"""Training several agents with several seeds, and tabulating their learning curves."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed
from tqdm.auto import tqdm
lazy import pandas as pd

from drl_agents.experiments.dependencies import Dependencies, record_dependencies
from drl_agents.experiments.env_definition import EnvDefinition
from drl_agents.experiments.factories import Factory, load_factory
from drl_agents.experiments.measures import MEASURE_LABELS
from drl_agents.experiments.reference import get_cached_reference, get_cached_risk_reference
from drl_agents.experiments.training import RunId, RunResult, annotate_errors, train_agent
from drl_agents.spreadsheets import write_csv
from drl_envs.checks import check_count
lazy from drl_agents.experiments.run_cache import RunCache

COLUMNS = ["agent", "seed", "timesteps", "samples", "seconds", *MEASURE_LABELS, "diverged"]
CSV_FILE_NAME = "compare.csv"


def compare(
    agents: Mapping[str, Factory | str] | Sequence[str],
    env: Any,
    total_timesteps: int,
    seeds: int | Iterable[int] = 10,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    checkpoints: int | Iterable[int] = 20,
    n_jobs: int | None = None,
    output: str | os.PathLike[str] | None = None,
    progress_bar: bool = True,
) -> pd.DataFrame:
    """Train every agent with every seed, and measure each run at each checkpoint.

    Parameters
    ----------
    agents : mapping of str to callable or str, or sequence of str
        Names and their factories, which are called as ``factory(env, seed=seed)``. A registered
        name such as ``"q-learning:omega=0.8"`` may replace a factory; a list of registered names
        may replace the mapping.
    env : str, callable, gymnasium.Env or FiniteMDP
        An id, an env factory, or an env or model that is copied for each run.
    total_timesteps : int
        The number of samples in each run.
    seeds : int or iterable of int, default 10
        The number of seeds, counted from 0, or the distinct seeds.
    env_kwargs : mapping, optional
        Keyword arguments for the id or the env factory.
    checkpoints : int or iterable of int, default 20
        The number of evenly spaced checkpoints, or their timesteps. `total_timesteps` is always
        included.
    n_jobs : int, optional
        The number of joblib workers; -1 is one per core. ``joblib.parallel_config`` selects the
        backend, such as Dask. By default the runs are sequential.
    output : str or path-like, optional
        A directory for ``compare.csv`` and the finished runs. A later call reuses a run if its
        untrained agent, env, checkpoints, seed and imported code are unchanged. To check this, each
        factory is called one more time per seed, in the calling process.
    progress_bar : bool, default True
        Whether to show a progress bar on standard error.

    Returns
    -------
    pandas.DataFrame
        One row per agent, seed and checkpoint, with the columns ``agent``, ``seed``,
        ``timesteps``, ``samples``, ``seconds``, ``cramer_distance``, ``mean_error``,
        ``start_distance``, ``regret``, ``episode_return``, ``greedy_mean``, ``greedy_cvar``,
        ``policy_changes``, ``negative_mass``
        and ``diverged``. A measure that is undefined for an agent or an env is NaN. A run that
        diverges ends with a row of NaN.

    Raises
    ------
    TypeError
        If an argument has the wrong type, or a factory does not return an agent.
    ValueError
        If `agents` is empty, an agent name or env id is unknown, or a number is out of range.

    Warns
    -----
    UserWarning
        For each agent, the warnings of its first run that has any. Also if `output` is set and a
        run cannot be hashed, in which case it is trained but not saved.

    Examples
    --------
    >>> runs = compare(["q-learning"], "FrozenLake-v1", 200, 2, checkpoints=2, progress_bar=False)
    >>> runs[["agent", "seed", "timesteps"]]
            agent  seed  timesteps
    0  q-learning     0        100
    1  q-learning     0        200
    2  q-learning     1        100
    3  q-learning     1        200
    """
    results = run_comparison(
        _resolve_factories(agents),
        EnvDefinition.from_env(env, env_kwargs),
        resolve_checkpoints(checkpoints, total_timesteps),
        _resolve_seeds(seeds),
        n_jobs=n_jobs,
        output_directory=output,
        progress_bar=progress_bar,
    )
    table = tabulate_results(results)
    if output is not None:
        write_csv(table, Path(output) / CSV_FILE_NAME)
    return table


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """Average each measure over seeds at the last checkpoint.

    Parameters
    ----------
    runs : pandas.DataFrame
        The result of `compare`.

    Returns
    -------
    pandas.DataFrame
        One row per agent, with the mean of ``seconds`` and of each measure that is defined for
        any agent. The column ``diverged`` counts the diverged runs, which the means exclude.

    Examples
    --------
    >>> runs = compare(["q-learning"], "FrozenLake-v1", 200, seeds=2, progress_bar=False)
    >>> summarise(runs).columns.tolist()
    ['mean_error', 'regret', 'policy_changes', 'seconds', 'diverged']
    """
    final_rows = runs.groupby(["agent", "seed"], sort=False).tail(1)
    finished = final_rows[~final_rows["diverged"]].groupby("agent", sort=False)
    summary = finished[[*MEASURE_LABELS, "seconds"]].mean().reindex(final_rows["agent"].unique())
    diverged_counts = final_rows.groupby("agent", sort=False)["diverged"].sum()
    return summary.dropna(axis="columns", how="all").assign(diverged=diverged_counts)


def run_comparison(
    factories: Mapping[str, Factory],
    env_definition: EnvDefinition,
    checkpoints: Sequence[int],
    seeds: Sequence[int],
    *,
    n_jobs: int | None,
    output_directory: str | os.PathLike[str] | None,
    progress_bar: bool,
) -> dict[RunId, RunResult]:
    """Train the runs that are not cached in `output_directory`, and save each as it finishes."""
    if n_jobs is not None and check_count("n_jobs", n_jobs, minimum=-(2**31)) == 0:
        raise ValueError("n_jobs must be a number of workers, or -1 for one per core, not 0")
    cache = None
    if output_directory is not None:
        cache = RunCache(output_directory, factories, env_definition, checkpoints, seeds)
    # In seed-major order a faulty factory fails early, and an interrupted comparison is balanced.
    run_ids = [(name, seed) for seed in seeds for name in factories]
    results = {run_id: result for run_id in run_ids if cache and (result := cache.load_run(run_id))}
    jobs = [
        delayed(_run_job)((name, seed), factories[name], env_definition, checkpoints, bool(cache))
        for name, seed in run_ids
        if (name, seed) not in results
    ]
    # An idle worker from an earlier call has that call's modules and environment variables, which
    # the cache keys do not describe. A unique initializer argument makes joblib start new workers.
    pool_options = {"initializer": id, "initargs": (env_definition.uuid,)} if cache else {}
    parallel = Parallel(
        n_jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None, **pool_options
    )
    progress = tqdm(total=len(run_ids), initial=len(results), unit="run", disable=not progress_bar)
    # Worker threads may corrupt the warning filters, so the filters are restored on exit.
    with progress, warnings.catch_warnings():
        try:
            for run_id, result, dependencies in parallel(jobs):
                if cache:
                    cache.save_run(run_id, result, dependencies)
                results[run_id] = result
                progress.update()
        finally:
            get_cached_reference.cache_clear()
            get_cached_risk_reference.cache_clear()
    for name in factories:
        # Warnings differ between seeds mainly in their numbers, so only one seed's are reissued.
        for message in next(filter(None, (results[name, seed].warnings for seed in seeds)), []):
            warnings.warn(f"{name}: {message}", stacklevel=3)
    return {(name, seed): results[name, seed] for name in factories for seed in seeds}


def tabulate_results(results: Mapping[RunId, RunResult]) -> pd.DataFrame:
    """Return one row per run and checkpoint, with `COLUMNS`."""
    rows = [
        {"agent": name, "seed": seed, **row, "diverged": result.diverged}
        for (name, seed), result in results.items()
        for row in result.rows
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def resolve_checkpoints(checkpoints: int | Iterable[int], total_timesteps: int) -> list[int]:
    """Return increasing timesteps that end with `total_timesteps`."""
    total = check_count("total_timesteps", total_timesteps)
    if not isinstance(checkpoints, Iterable):
        count = min(check_count("checkpoints", checkpoints), total)
        return [total * (index + 1) // count for index in range(count)]
    timesteps = {check_count("each of checkpoints", timestep) for timestep in checkpoints}
    if max(timesteps, default=0) > total:
        raise ValueError(f"checkpoints must be <= total_timesteps={total}, not {max(timesteps)}")
    return sorted(timesteps | {total})


def _resolve_factories(agents: Mapping[str, Factory | str] | Sequence[str]) -> dict[str, Factory]:
    if isinstance(agents, list | tuple) and all(isinstance(name, str) for name in agents):
        agents = {name: name for name in agents}
    if not isinstance(agents, Mapping):
        raise TypeError(f"agents must map names to factories, or list names, not {agents!r}")
    if not agents:
        raise ValueError("agents is empty: at least one agent is required")
    for name, factory in agents.items():
        if not (isinstance(factory, str) or callable(factory)):
            raise TypeError(
                f"agents[{name!r}] must be a factory, called as factory(env, seed=seed), "
                f"or a registered name, not {type(factory).__name__}"
            )
    return {
        name: load_factory(factory) if isinstance(factory, str) else factory
        for name, factory in agents.items()
    }


def _resolve_seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(check_count("seeds", seeds)))
    seed_list = [check_count("each of seeds", seed, minimum=0) for seed in seeds]
    if not seed_list or len(set(seed_list)) < len(seed_list):
        raise ValueError(f"seeds must be non-empty and have no duplicates, not {seed_list}")
    return seed_list


def _run_job(
    run_id: RunId,
    factory: Factory,
    env_definition: EnvDefinition,
    checkpoints: Sequence[int],
    is_cached: bool,
) -> tuple[RunId, RunResult, Dependencies]:
    _, seed = run_id
    with annotate_errors(run_id):
        result = train_agent(factory, env_definition, seed, checkpoints)
    # Only the process that trained the agent knows which modules training imported.
    return run_id, result, record_dependencies() if is_cached else {}
