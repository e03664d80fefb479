import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.released_files import (
    CNN_AGENTS,
    DEEP_AGENTS,
    DEEP_DIRECTORY,
    DEEP_ENV_ID,
    ImageEnv,
    compute_deep_outputs,
)

pytest.importorskip("sb3_contrib")

import gymnasium as gym

from drl_agents import deep


def assert_saved_outputs(model, path):
    outputs = compute_deep_outputs(model)
    with np.load(path.with_suffix(".npz")) as expected:
        assert outputs.keys() == expected.keys()
        for key, output in outputs.items():
            assert_allclose(output, expected[key], rtol=1e-4, atol=1e-4, err_msg=key)


@pytest.mark.parametrize("version", ["0.1.0"])
@pytest.mark.parametrize("name", DEEP_AGENTS)
def test_released_model_loads_predicts_the_same_and_resumes(name, version):
    path = DEEP_DIRECTORY / version / f"{name}.zip"
    model = getattr(deep, name).load(path, gym.make(DEEP_ENV_ID), device="cpu")
    assert_saved_outputs(model, path)
    assert model.learn(40, reset_num_timesteps=False).num_timesteps == 1040


@pytest.mark.parametrize("name", CNN_AGENTS)
def test_released_cnn_model_keeps_its_network_when_saved_again(name, tmp_path):
    path, algorithm = DEEP_DIRECTORY / "0.1.0" / f"{name}_cnn.zip", getattr(deep, name)
    algorithm.load(path, device="cpu").save(tmp_path / "agent")
    model = algorithm.load(tmp_path / "agent", ImageEnv(), device="cpu")
    assert_saved_outputs(model, path)
    assert model.learn(108)._n_updates == 2
