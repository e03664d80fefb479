import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.continuous_files import AGENT_OPTIONS, TRAINING_STEPS, build_env, compute_outputs
from tests.released_files import DEEP_DIRECTORY

pytest.importorskip("sb3_contrib")

from drl_agents import deep


@pytest.mark.parametrize("directory_name", ["continuous-1"])
@pytest.mark.parametrize("name", AGENT_OPTIONS)
def test_saved_model_loads_predicts_the_same_and_resumes(name, directory_name):
    path = DEEP_DIRECTORY / directory_name / f"{name}.zip"
    model = getattr(deep, name).load(path, build_env(name), device="cpu")
    outputs = compute_outputs(model)
    with np.load(path.with_suffix(".npz")) as expected:
        assert outputs.keys() == expected.keys()
        for key, output in outputs.items():
            assert_allclose(output, expected[key], rtol=1e-4, atol=1e-4, err_msg=key)
    assert model.learn(4, reset_num_timesteps=False).num_timesteps == TRAINING_STEPS + 4
