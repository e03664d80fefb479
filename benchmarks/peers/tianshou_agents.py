"""Tianshou's IQN and FQF on CartPole-v1, run as a script by an interpreter that has Tianshou.

Each input line is an agent's name and a number of steps. The answer is the CPU time that it took to
train for that many more steps, in Tianshou's collector and update without its trainer.
"""

import sys
import time

import gymnasium as gym

LEVEL_COUNT, BATCH_SIZE, STEPS_PER_UPDATE, LEARNING_STARTS = 32, 32, 4, 100


def build_algorithm(name, env):
    """Return an agent with two layers of 64 units before τ's embedding, and one after it."""
    from tianshou.algorithm.modelfree import fqf, iqn
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.utils.net import discrete
    from tianshou.utils.net.common import Net

    layers = {
        "preprocess_net": Net(state_shape=4, hidden_sizes=[64, 64]),
        "action_shape": 2,
        "hidden_sizes": [64],
    }
    acting = {"action_space": env.action_space, "eps_training": 0.01}
    training = {"optim": AdamOptimizerFactory(lr=5e-5), "target_update_freq": 2500}
    if name == "IQN":
        sizes = dict.fromkeys(
            ["sample_size", "online_sample_size", "target_sample_size"], LEVEL_COUNT
        )
        policy = iqn.IQNPolicy(model=discrete.ImplicitQuantileNetwork(**layers), **sizes, **acting)
        return iqn.IQN(policy=policy, **training)
    policy = fqf.FQFPolicy(
        model=discrete.FullQuantileFunction(**layers),
        fraction_model=discrete.FractionProposalNetwork(LEVEL_COUNT, 64),
        **acting,
    )
    return fqf.FQF(
        policy=policy,
        fraction_optim=AdamOptimizerFactory(lr=5e-7),
        num_fractions=LEVEL_COUNT,
        **training,
    )


def build_training_job(name):
    """Return a function that trains one agent for a number of steps."""
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.torch_utils import policy_within_training_step

    algorithm = build_algorithm(name, env := gym.make("CartPole-v1"))
    buffer = VectorReplayBuffer(10_000, 1)
    collector = Collector(algorithm, DummyVectorEnv([lambda: env]), buffer, exploration_noise=True)
    collector.collect(n_step=LEARNING_STARTS, reset_before_collect=True)

    def train_agent(steps):
        with policy_within_training_step(algorithm.policy):
            for _ in range(steps // STEPS_PER_UPDATE):
                collector.collect(n_step=STEPS_PER_UPDATE)
                algorithm.update(buffer, BATCH_SIZE)

    return train_agent


def main():
    """Answer each line of the standard input."""
    import torch

    torch.set_num_threads(1)
    jobs = {name: build_training_job(name) for name in ("IQN", "FQF")}
    for line in sys.stdin:
        name, steps = line.split()
        start = time.process_time()
        jobs[name](int(steps))
        print(time.process_time() - start, flush=True)


if __name__ == "__main__":
    main()
