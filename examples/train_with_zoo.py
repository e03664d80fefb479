"""Train a deep agent through RL Zoo (`pip install rl_zoo3`), with all of the Zoo's flags:

python examples/train_with_zoo.py --algo c51 --env CartPole-v1
"""

import sys
from pathlib import Path

from rl_zoo3 import ALGOS
from rl_zoo3.train import train

from drl_agents.deep import C51, FQF, IQN, NCQRDQN, NDQFN, SPLDQN

SETTINGS_PATH = Path(__file__).with_name("zoo_settings.yml")


def main():
    """Register the deep agents with the Zoo, and run its training script."""
    ALGOS.update(
        {agent.__name__.lower(): agent for agent in (C51, IQN, FQF, NCQRDQN, NDQFN, SPLDQN)}
    )
    # The Zoo has no hyperparameters for these agents. A later --conf-file overrides this one.
    sys.argv[1:1] = ["--conf-file", str(SETTINGS_PATH)]
    train()


if __name__ == "__main__":
    main()
