"""The options and the loop over seeds that the benchmarks of the discrete deep agents share."""

import itertools

import joblib

AGENTS = ["C51", "IQN", "FQF", "NCQRDQN", "NDQFN", "SPLDQN"]


def add_run_arguments(parser, steps):
    """Add the options that `map_runs` and the agents take."""
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=AGENTS)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")


def map_runs(run, args):
    """Yield each agent's name, and ``run(name, seed, args)`` for each seed."""
    results = joblib.Parallel(args.jobs, return_as="generator")(
        joblib.delayed(run)(name, seed, args) for name in args.agents for seed in range(args.seeds)
    )
    yield from zip(args.agents, itertools.batched(results, args.seeds, strict=True), strict=True)
