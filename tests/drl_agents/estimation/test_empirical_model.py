from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drl_agents import ReturnDistribution
from drl_agents.estimation.empirical_model import CountedModel
from drl_agents.estimation.reward_histogram import argsort_stable

transitions = st.tuples(
    st.integers(0, 5), st.integers(0, 2), st.sampled_from([-1.0, 0.0, 0.1, 7.0]), st.booleans()
)


def to_counter(model):
    *outcome, counts = (column.tolist() for column in model.get_outcomes())
    return Counter(dict(zip(zip(*outcome, strict=True), counts, strict=True)))


operations = st.sampled_from(["add", "read", "export", "add_weighted"])


@given(st.lists(st.tuples(st.lists(transitions, min_size=1), operations)))
def test_counts_are_independent_of_batching_reads_and_exports(batches):
    model, expected = CountedModel(3, 2), Counter()
    for batch, operation in batches:
        counts = [2] * len(batch) if operation == "add_weighted" else None
        model.add(*zip(*batch, strict=True), counts)
        expected.update(batch * (2 if counts else 1))
        if operation == "read":
            model.to_mdp()
        if operation == "export":
            model = CountedModel.from_arrays(3, 2, model.export_arrays())
    assert to_counter(model) == expected
    visits = np.bincount([pair for pair, *_ in expected.elements()], minlength=6)
    assert model.visits.ravel().tolist() == visits.tolist()


def test_add_copies_its_input_arrays():
    model = CountedModel(2, 1)
    batch = [np.array([0]), np.array([1]), np.array([2.0]), np.array([True])]
    model.add(*batch)
    model.add(*batch, counts=np.ones(1))
    for array in batch:
        array[:] = 0
    assert to_counter(model) == {(0, 1, 2.0, True): 2}


def test_mdp_has_the_empirical_frequencies():
    model = CountedModel(3, 2)
    model.add([0, 0, 0, 2, 3], [1, 1, 1, 2, 0], [-1, -100, -1, 0, 5], [0, 0, 0, 0, 1])
    model.add_starts([0, 0, 0, 1])
    mdp = model.to_mdp(gamma=0.5, action_mask=[[1, 1], [1, 0], [0, 1]], unknown_return=-9)
    assert mdp.action_mask.tolist() == [[True, False], [True, False], [False, True]]
    assert mdp.rewards[:2].tolist() == [-100, -1]
    assert mdp.probabilities[:2] == pytest.approx([1 / 3, 2 / 3])
    assert mdp.expected_rewards() == pytest.approx(np.array([[-34, -9], [0, 5], [-9, -9]]))
    assert mdp.terminated[mdp.offsets[4] :].all()
    assert mdp.initial_distribution.tolist() == [0.75, 0.25, 0]
    assert mdp.gamma == 0.5


def test_many_discrete_outcomes_are_stored_exactly():
    rng = np.random.default_rng(0)
    pairs, rewards = rng.integers(100, size=200_000), rng.integers(1000, size=200_000) / 10
    model = CountedModel(1, 100)
    model.add(pairs, 0 * pairs, rewards, pairs < 0)
    expected = Counter(
        (pair, 0, reward, False) for pair, reward in zip(pairs, rewards, strict=True)
    )
    assert to_counter(model) == expected


@pytest.mark.parametrize("batches", [1, 40])
@pytest.mark.parametrize("n_pairs", [1, 1100])
@pytest.mark.parametrize(
    "sample_rewards",
    [
        lambda rng, size: 1e6 + rng.normal(size=size),
        lambda rng, size: -rng.lognormal(sigma=2, size=size),
        lambda rng, size: rng.standard_t(2, size=size),
        lambda rng, size: rng.normal(size=size) - 1e4 * (rng.random(size) < 1e-4),
        lambda rng, size: rng.normal(size=size) + 1e9 * (np.arange(size) == size - 1),
        lambda rng, size: rng.exponential(size=size) * (rng.random(size) < 0.5),
    ],
    ids=["offset", "lognormal", "student", "outliers", "extreme outlier", "half zero"],
)
def test_binning_continuous_rewards_preserves_mean_variance_and_tails(
    sample_rewards, n_pairs, batches
):
    rng = np.random.default_rng(0)
    rewards = sample_rewards(rng, 600_000)
    model = CountedModel(1, n_pairs)
    # Every other pair has a single reward, which must stay bit-exact.
    other_pairs = np.arange(1, n_pairs)
    model.add(other_pairs, 0 * other_pairs, other_pairs / 7, other_pairs < 0)
    for batch in np.split(rewards, batches):
        zeros = np.zeros(batch.size, int)
        model.add(zeros, zeros, batch, zeros)
    outcomes = model.get_outcomes()
    is_first_pair = outcomes.pairs == 0
    assert outcomes.rewards[~is_first_pair].tolist() == (other_pairs / 7).tolist()
    assert is_first_pair.sum() <= (256 if n_pairs == 1 else 48)

    binned = ReturnDistribution(
        outcomes.rewards[is_first_pair], outcomes.counts[is_first_pair] / rewards.size
    )
    exact = ReturnDistribution(rewards, np.full(rewards.size, 1 / rewards.size))
    assert binned.mean() == pytest.approx(rewards.mean(), rel=1e-11)
    assert binned.variance() == pytest.approx(rewards.var(), rel=0.03)
    for alpha in (0.01, 0.05, 0.25):
        for tail in ("lower", "upper"):
            expected_deviation = exact.cvar(alpha, tail) - rewards.mean()
            assert binned.cvar(alpha, tail) - rewards.mean() == pytest.approx(
                expected_deviation, rel=0.03
            )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pairs": [4]}, r"pairs\[0\] must be from 0 to 3"),
        ({"next_states": [-1]}, r"next_states\[0\] must be from 0 to 1"),
        ({"next_states": [0, 1]}, "next_states must have shape"),
        ({"rewards": [np.nan]}, r"rewards\[0\] is nan"),
        ({"terminated": [2]}, r"terminated\[0\] must be True or False"),
        ({"counts": [-1]}, r"counts\[0\] is negative"),
        ({"starts": [1]}, "starts must have shape"),
    ],
)
def test_from_arrays_rejects_invalid_arrays(overrides, message):
    model = CountedModel(2, 2)
    model.add([3], [1], [0.5], [False])
    with pytest.raises(ValueError, match=message):
        CountedModel.from_arrays(2, 2, model.export_arrays() | overrides)


def test_rejected_batch_leaves_the_model_unchanged():
    model = CountedModel(2, 2)
    with pytest.raises(ValueError, match=r"rewards\[1\] is inf"):
        model.add([0, 1], [0, 0], [1, np.inf], [False, False])
    assert not model.visits.any()
    assert not to_counter(model)


@given(st.lists(st.integers(0, 3) | st.integers(2**61, 2**61 + 3)))
def test_argsort_stable_matches_a_stable_sort(keys):
    order = argsort_stable(np.array(keys, np.int64))
    assert order.tolist() == sorted(range(len(keys)), key=keys.__getitem__)
