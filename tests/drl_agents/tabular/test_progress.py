import subprocess
import sys

SCRIPT = """
import sys
import drl_agents, drl_envs
assert not {"pandas", "matplotlib", "torch"} & set(sys.modules)
for agent_class in (drl_agents.SpeedyCategoricalControl, drl_agents.ModelBasedCategorical):
    agent = agent_class("FrozenLake-v1", verbose=1, seed=0)
    agent.learn(2000, lambda names, _: names["self"].get_env().num_envs == 1, progress_bar=True)
    agent.distribution(0)
assert not {"pandas", "matplotlib", "torch"} & set(sys.modules)
"""


def test_verbose_and_the_progress_bar_need_no_heavy_import():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "rollout/ep_rew_mean=" in run.stdout
    assert run.stdout.count("time/total_timesteps=2000") == 2
    assert "100%" in run.stderr
