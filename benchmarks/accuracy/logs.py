"""Policy improvement and interval coverage of `estimate_mdp`, on logs from known models.

python -m benchmarks.accuracy.logs [policies | intervals] [SEED_COUNT]
"""

import sys
from collections.abc import Iterator
from functools import cache

import numpy as np
import pandas as pd

from benchmarks.accuracy.log_scenarios import (
    LoggingScenario,
    build_held_out_problems,
    build_irregular_problems,
    build_problems,
)

ALPHA = 0.1
FIRST_SEED = 5000


def tabulate_policies(seed_count: int) -> Iterator[str]:
    """Yield a Markdown table of the mean gain, and of how often the improved policy is no worse."""
    yield "| log | 20 episodes | 100 | 500 |\n|---|---|---|---|"
    problems = build_problems() | build_held_out_problems()
    del problems["random 20 × 4, all actions tied"]
    for name, problem in problems.items():
        cells = []
        for episodes in (20, 100, 500):
            seeds = range(FIRST_SEED, FIRST_SEED + seed_count)
            gains = np.array(
                [problem.compute_gain(problem.fit_simulated_log(episodes, seed)) for seed in seeds]
            )
            cells.append(f"{gains.mean():.2f} ({np.mean(gains >= -1e-9):.0%})")
        yield f"| {name} | {' | '.join(cells)} |"


def score_reports(problem: LoggingScenario, episodes: int, seeds: range) -> pd.DataFrame:
    """Return every report's table, with the true value in the column `expected`."""

    @cache
    def compute_statistics(policy_bytes: bytes) -> np.ndarray:
        policy = np.frombuffer(policy_bytes).reshape(problem.behaviour_policy.shape)
        return problem.compute_statistics(policy, ALPHA)

    tables = {}
    for seed in seeds:
        fit = problem.fit_simulated_log(episodes, seed)
        report = fit.report(ALPHA, policy=problem.get_candidate_actions, replicates=399, seed=seed)
        policies = (
            problem.behaviour_policy,
            problem.build_deployed_policy(fit),
            problem.candidate_policy,
        )
        logged, improved, candidate = (compute_statistics(each.tobytes()) for each in policies)
        expected = np.concatenate(
            (logged, improved, improved - logged, candidate, candidate - logged)
        )
        tables[seed] = report.table.assign(expected=expected, is_model_valid=report.is_model_valid)
    return pd.concat(tables, names=["seed"])


def summarise_intervals(scores: pd.DataFrame) -> pd.DataFrame:
    """Return each figure's number of intervals, their coverage, and their relative width.

    The calibrated width is twice the 90% quantile of the estimate's absolute error.
    """
    scores = scores.dropna(subset="low")
    tolerance = 1e-9 * (1 + scores.expected.abs())
    groups = pd.DataFrame(
        {
            "covers": scores.expected.between(scores.low - tolerance, scores.high + tolerance),
            "width": scores.high - scores.low,
            "error": (scores.estimate - scores.expected).abs(),
        }
    ).groupby(["policy", "figure"], sort=False)
    calibrated_widths = 2 * groups.error.quantile(0.9)
    return pd.DataFrame(
        {
            "count": groups.size(),
            "coverage": groups.covers.mean(),
            "width": groups.width.median() / calibrated_widths.where(calibrated_widths > 1e-9),
        }
    )


def format_scores(scores: pd.DataFrame, seed_count: int) -> list[str]:
    """Return the cells of one row of `tabulate_intervals`."""
    summary, cells = summarise_intervals(scores), []
    for policy in ("logged", "improved", "candidate"):
        rows = summary.reindex([(policy, figure) for figure in ("mean", "VaR", "CVaR")])
        # The coverage of a few intervals says little.
        if not (count := rows["count"].fillna(0).max()) >= seed_count / 5:
            cells.append(f"{count:.0f} printed")
            continue
        coverages = "/".join(
            "–" if np.isnan(each) else f"{100 * each:.0f}" for each in rows.coverage
        )
        share = f", {count:.0f} printed" if count < 0.9 * seed_count else ""
        cells.append(f"{coverages} ({rows.width.drop((policy, 'VaR')).max():.1f}{share})")
    means = scores.xs("mean", level="figure")
    gains = means[means.index.isin(["gain", "candidate_gain"], level="policy")]
    false_claims = gains[(gains.low > 0) & (gains.expected <= 1e-9)].index.unique("seed").size
    claims = ((gains.low > 0) & gains.index.isin(["gain"], level="policy")).sum()
    rejections = (~means.xs("logged", level="policy").is_model_valid).sum()
    return [*cells, *(f"{each / seed_count:.0%}" for each in (claims, false_claims, rejections))]


def tabulate_intervals(seed_count: int) -> Iterator[str]:
    """Yield a Markdown table of interval coverage, and of claims of improvement."""
    yield "| log | episodes | logged | improved | candidate | claims | false claims | rejected |"
    yield "|---" * 8 + "|"
    markov = dict(list(build_problems().items())[:6]) | build_held_out_problems()
    for name, problem in (markov | build_irregular_problems()).items():
        for episodes in (20, 200) if name in markov else (200, 2000):
            scores = score_reports(problem, episodes, range(FIRST_SEED, FIRST_SEED + seed_count))
            yield f"| {name} | {episodes:,} | {' | '.join(format_scores(scores, seed_count))} |"


if __name__ == "__main__":
    tabulators = {"policies": tabulate_policies, "intervals": tabulate_intervals}
    for part in sys.argv[1:2] or tabulators:
        for line in tabulators[part](int(sys.argv[2]) if sys.argv[2:] else 40):
            print(line, flush=True)
        print()
