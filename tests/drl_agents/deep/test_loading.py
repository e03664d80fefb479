"""The checks of `load`."""

import io
import zipfile

import numpy as np
import pytest

pytest.importorskip("sb3_contrib")

from drl_agents.deep import C51, IQN
from tests.drl_agents.deep.helpers import build_small_agent, has_equal_weights


def save_agent(algorithm, **kwargs):
    (agent := build_small_agent(algorithm, **kwargs)).save(file := io.BytesIO())
    return agent, file


def test_flipped_bit_in_weights_is_rejected():
    agent, file = save_agent(C51)
    contents, member = file.getvalue(), zipfile.ZipFile(file).getinfo("policy.pth")
    for offset in np.random.default_rng(0).integers(100, member.file_size, 40):
        damaged = bytearray(contents)
        damaged[member.header_offset + offset] ^= 1 << offset % 8
        for load in (C51.load, agent.set_parameters):
            with pytest.raises(ValueError, match=r"damaged.*policy\.pth"):
                load(io.BytesIO(damaged))


def test_truncated_or_missing_file_is_rejected(tmp_path):
    (tmp_path / "agent.zip").write_bytes(save_agent(C51)[1].getvalue()[:-100])
    with pytest.raises(ValueError, match="agent is damaged"):
        C51.load(tmp_path / "agent")
    with pytest.raises(FileNotFoundError):
        C51.load(tmp_path / "other")


def test_load_applies_options_that_weights_do_not_depend_on():
    agent, file = save_agent(IQN, n_cosines=4)
    options = {"kappa": 1, "n_cosines": 4, "n_quantiles": 32, "double_q": True, "n_steps": 5}
    loaded = IQN.load(file, device="cpu", **options)
    assert (loaded.quantile_net.head.kappa, loaded.double_q) == (1, True)
    assert loaded.replay_buffer.n_steps == 5
    assert has_equal_weights(agent.policy, loaded.policy)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"v_max": 100}, ValueError, "v_max=100: .* trained with v_max=None"),
        ({"n_atoms": 51}, ValueError, "n_atoms=51: .* trained with n_atoms=7"),
        ({"horizon": 5}, ValueError, "horizon=5"),
        ({"kappa": 1}, TypeError, "unexpected keyword 'kappa'"),
    ],
)
def test_load_rejects_other_options(options, error, message):
    with pytest.raises(error, match=message):
        C51.load(save_agent(C51, n_atoms=7)[1], **options)
