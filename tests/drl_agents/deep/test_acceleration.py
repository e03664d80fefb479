"""Compiled and captured updates against the eager ones."""

import copy

import gymnasium as gym
import pytest

pytest.importorskip("sb3_contrib")

import torch
from stable_baselines3.common.utils import set_random_seed

from drl_agents import CVaR
from drl_agents.deep import C51, FQF, NCQRDQN, PrioritizedReplayBuffer
from drl_agents.deep.updates import AdamStep
from tests.drl_agents.deep.helpers import build_small_agent, parametrize_algorithms

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def train_twice(agent):
    """Train, replace the optimiser's tensors, and train at another learning rate."""
    agent.learn(60).set_parameters(copy.deepcopy(agent.get_parameters()))
    return agent.learn(40, reset_num_timesteps=False)


def assert_close_weights(first, second):
    states = (agent.policy.state_dict() for agent in (first, second))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


def test_adam_step_matches_torch_adam():
    torch.manual_seed(0)
    ours = torch.nn.Linear(3, 2)
    reference = copy.deepcopy(ours)
    optimizer = torch.optim.Adam(reference.parameters(), betas=(0.5, 0.9), eps=0.1)
    step = AdamStep(torch.optim.Adam(ours.parameters(), betas=(0.5, 0.9), eps=0.1))
    for learning_rate in (0.1, 0.3, 0.01):
        inputs = torch.randn(4, 3)
        step.set_learning_rate(learning_rate)
        step.minimize_loss(ours(inputs).square().sum(), None)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        reference(inputs).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), reference.state_dict())


def test_traced_training_matches_eager_training(monkeypatch):
    # Run the trace as it is: generating and building its C++ code takes half a minute.
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: torch.no_grad()(graph))
    options = {"objective": CVaR(0.5), "n_quantiles": 4, "max_grad_norm": 0.1}
    options["learning_rate"] = lambda progress: 0.02 * progress
    eager, compiled = (
        build_small_agent(NCQRDQN, "drl_envs:Inventory-v0", compile=flag, **options).learn(80)
        for flag in (False, True)
    )
    assert_close_weights(eager, compiled)
    assert copy.deepcopy(compiled).compile


def test_compile_rejects_other_optimizers():
    agent = build_small_agent(C51, compile=True, policy_kwargs={"optimizer_class": torch.optim.SGD})
    with pytest.raises(ValueError, match="compile=True needs Adam"):
        agent.learn(40)


@requires_cuda
@pytest.mark.parametrize("algorithm", [C51, FQF, NCQRDQN])
@pytest.mark.parametrize(
    "options",
    [{}, {"objective": CVaR(0.5), "horizon": 5, "replay_buffer_class": PrioritizedReplayBuffer}],
)
def test_cuda_graph_matches_cpu_training(algorithm, options):
    options = options | {"learning_rate": lambda progress: 0.01 * progress, "max_grad_norm": 1}
    agents = []
    for device in ("cpu", "cuda"):
        is_cuda = device == "cuda"
        options |= {"compile": is_cuda, "replay_buffer_kwargs": {"store_on_device": is_cuda}}
        agent = build_small_agent(algorithm, "drl_envs:Inventory-v0", device=device, **options)
        agent.set_parameters(copy.deepcopy(agents[0][1] if agents else agent.get_parameters()))
        agents.append((agent, copy.deepcopy(agent.get_parameters())))
    for agent, _ in agents:
        set_random_seed(0)
        train_twice(agent).policy.cpu()
    assert_close_weights(agents[0][0], agents[1][0])


@requires_cuda
@parametrize_algorithms
def test_agent_trained_on_cuda_loads_on_cpu_and_back(algorithm, tmp_path):
    build_small_agent(algorithm, device="cuda").learn(100).save(tmp_path / "agent")
    algorithm.load(tmp_path / "agent", gym.make("CartPole-v1"), "cpu").learn(40).save(
        tmp_path / "agent"
    )
    agent = algorithm.load(tmp_path / "agent", gym.make("CartPole-v1"), "cuda").learn(60)
    assert all(each.is_cuda and each.isfinite().all() for each in agent.policy.parameters())
