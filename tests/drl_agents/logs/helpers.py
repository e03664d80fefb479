import pandas as pd


def build_log(header, *rows):
    return pd.DataFrame(rows, columns=header.split())


def get_outcomes(fit, state, action):
    """Return a pair's {(next state label, or None at termination, reward): probability}."""
    mdp = fit.mdp
    pair = fit.state_index(state) * mdp.n_actions + fit.actions.index(action)
    outcomes = {}
    for index in range(mdp.offsets[pair], mdp.offsets[pair + 1]):
        next_state = None if mdp.terminated[index] else fit.states[mdp.next_states[index]]
        key = next_state, mdp.rewards[index]
        outcomes[key] = outcomes.get(key, 0) + mdp.probabilities[index]
    return outcomes


def get_initial_distribution(fit):
    return {
        state: probability
        for state, probability in zip(fit.states, fit.mdp.initial_distribution, strict=True)
        if probability
    }


def summarise_fit(fit):
    """Return the values on which two fits of the same log must agree."""
    outcomes = {
        (state, action): {
            key: round(probability, 12)
            for key, probability in get_outcomes(fit, state, action).items()
        }
        for state, visits in zip(fit.states, fit.coverage.visits, strict=True)
        for action, count in zip(fit.actions, visits, strict=True)
        if count
    }
    return outcomes, get_initial_distribution(fit), fit.coverage.rows, fit.coverage.episodes
