import numpy as np
import pytest
from numpy.testing import assert_allclose

import drl_agents
from drl_agents import TabularAgent
from tests.released_files import (
    TABULAR_AGENTS,
    TABULAR_DIRECTORY,
    TABULAR_ENV_ID,
    compute_tabular_outputs,
)


@pytest.mark.filterwarnings("ignore:the unadjusted rule")
@pytest.mark.parametrize(
    "path",
    sorted(TABULAR_DIRECTORY.glob("*/*.zip")),
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_released_agent_loads_predicts_the_same_and_resumes(path):
    name, sampling = path.stem.split("_")
    agent = TabularAgent.load(path)
    assert (type(agent).__name__, agent.sampling) == (TABULAR_AGENTS[name][0], sampling)
    outputs = compute_tabular_outputs(agent)
    with np.load(path.with_suffix(".npz")) as expected:
        assert outputs.keys() == expected.keys()
        for key, output in outputs.items():
            assert_allclose(output, expected[key], rtol=1e-9, atol=1e-12, err_msg=key)
    agent.set_env(TABULAR_ENV_ID)
    assert agent.learn(640, reset_num_timesteps=False).visits.sum() == 6400 + 640


@pytest.mark.parametrize("name", ["SpeedyCategoricalControl", "QLearning"])
def test_default_agent_takes_the_parameters_of_a_version_1_file(name):
    path = TABULAR_DIRECTORY / "0.1.0" / f"{name}_trajectory.zip"
    agent = getattr(drl_agents, name)(TABULAR_ENV_ID, seed=0)
    agent.set_parameters(path)
    with np.load(path.with_suffix(".npz")) as expected:
        assert_allclose(agent.q_values, expected["q_values"], rtol=1e-9, atol=1e-12)
    assert agent.learn(640).visits.sum() == 6400 + 640
