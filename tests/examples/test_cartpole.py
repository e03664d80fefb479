from examples.cartpole_discretised import main


def test_mean_episode_length_exceeds_200_steps():
    assert main(30_000) > 200
