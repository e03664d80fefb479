"""Define an MDP, then solve it, evaluate it exactly, and learn it from samples."""

from drl_agents import SpeedyCategoricalControl, evaluate, solve
from drl_envs import FiniteMDP

# MACHINE[state][action] lists (probability, next state, reward, terminated).
MACHINE = {
    "good": {
        "run": [(0.8, "good", 10, False), (0.2, "worn", 10, False)],
        "service": [(1.0, "good", -5, False)],
    },
    "worn": {
        "run": [(0.9, "worn", 6, False), (0.1, "worn", -100, True)],
        "service": [(0.7, "good", -5, False), (0.3, "good", -20, False)],
    },
}


def main(sweeps=20_000):
    """Return the exact and the learned return distribution of the optimal policy."""
    mdp = FiniteMDP.from_outcomes(MACHINE, gamma=0.9)
    solution = solve(mdp)
    print("When worn:", solution.get_action("worn"))

    exact = evaluate(mdp, solution).start
    agent = SpeedyCategoricalControl(mdp, seed=0)
    learned = agent.learn(sweeps * agent.samples_per_sweep).distribution("good")
    for name, returns in (("exact", exact), ("learned", learned)):
        print(f"{name:8} mean {returns.mean():.1f}, CVaR 5% {returns.cvar(0.05):.1f}")
    return exact, learned


if __name__ == "__main__":
    main()
