"""From a machine's labelled costs to a saved CVaR-optimal policy and its table."""

from drl_agents import CVaR, solve
from drl_envs import FiniteMDP

states, P = ["new", "good", "worn", "bad"], {}
for i, (p, cost) in enumerate([(0.002, 20), (0.01, 40), (0.04, 90), (0.15, 160)]):
    state, better, worse, q = states[i], states[max(i - 1, 0)], states[min(i + 1, 3)], (1 - p) / 4
    run = [(3 * q, state, cost, False), (q, worse, cost, False), (p, "new", 3000, False)]
    repair = [(0.8, better, 250, False), (0.2, state, 400, False)]
    P[state] = {"run": run, "repair": repair, "replace": [(1, "new", 900, False)]}
policy = solve(FiniteMDP.from_outcomes(P, costs=True), objective=CVaR(confidence=0.95), horizon=24)
policy.save("machine_policy.npz")
print(policy.to_frame().to_string(index=False))
