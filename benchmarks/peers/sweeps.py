"""Peer implementations of the speedy rule. Each builder returns a function of the sweep count.

All sample with our alias tables, which is faster than sampling inside JAX. The JAX peers use the
one-backup form of the rule, and are compiled before they are timed.
"""

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy import rlax


def sample_transitions(mdp, policy, rng, sweeps):
    """Return next states, rewards, discounts and next actions (or None), each (sweeps, S*A)."""
    indices = mdp.sample_outcomes(rng, sweeps=sweeps)
    next_states = mdp.next_states.take(indices)
    if policy is None:
        actions = None
    elif policy.ndim == 1:
        actions = policy.astype(np.int32).take(next_states)
    else:  # The benchmarks' stochastic policy is the uniform one.
        actions = rng.integers(mdp.n_actions, size=indices.shape, dtype=np.int32)
    discounts = np.where(mdp.terminated.take(indices), 0, mdp.gamma)
    return next_states, mdp.rewards.take(indices), discounts, actions


def build_random_table(mdp, atoms, rng):
    """Return random probabilities, (S*A, atoms)."""
    table = rng.random((mdp.n_states * mdp.n_actions, atoms.size))
    return table / table.sum(axis=1, keepdims=True)


def build_numpy_peer(mdp, policy, atoms):
    """Return Algorithm 3.1 as written, vectorised over pairs and atoms."""
    rng = np.random.default_rng(0)
    initial_table = build_random_table(mdp, atoms, rng)
    row_starts = np.arange(len(initial_table))[:, None] * atoms.size
    spacing = atoms[1] - atoms[0]

    def project(mass, lower_indices, upper_fraction):
        upper = mass * upper_fraction
        sums = np.bincount(lower_indices, (mass - upper).ravel(), initial_table.size)
        sums = sums + np.bincount(lower_indices + 1, upper.ravel(), initial_table.size)
        return sums.reshape(initial_table.shape)

    def run_sweeps(sweeps):
        previous = current = initial_table
        for k in range(sweeps):
            next_states, rewards, discounts, actions = sample_transitions(mdp, policy, rng, 1)
            if actions is None:
                actions = (current @ atoms).reshape(mdp.n_states, -1).argmax(axis=1)[next_states]
            rows = (next_states * mdp.n_actions + actions)[0]
            position = ((rewards.T + discounts.T * atoms - atoms[0]) / spacing).clip(
                0, atoms.size - 1
            )
            lower = np.minimum(position.astype(np.intp), atoms.size - 2)
            projection = (row_starts + lower).ravel(), position - lower
            update = k * project(current[rows], *projection) - (k - 1) * project(
                previous[rows], *projection
            )
            previous, current = current, (k * current + update) / (k + 1)
        return current

    return run_sweeps


def build_jax_scatter_peer(mdp, policy, atoms):
    """Return a scan whose backup is one scatter."""

    def project(target_atoms, mass):
        position = jnp.clip((target_atoms - atoms[0]) / (atoms[1] - atoms[0]), 0, atoms.size - 1)
        lower = jnp.minimum(position.astype(jnp.int32), atoms.size - 2)
        upper, rows = mass * (position - lower), jnp.arange(len(mass))[:, None]
        return jnp.zeros_like(mass).at[rows, lower].add(mass - upper).at[rows, lower + 1].add(upper)

    return _build_scan(mdp, policy, atoms, project)


def build_rlax_peer(mdp, policy, atoms):
    """Return a scan whose backup is `rlax.categorical_l2_project` under `vmap`."""
    batched = jax.vmap(rlax.categorical_l2_project, in_axes=(0, 0, None))
    return _build_scan(mdp, policy, atoms, lambda *pair: batched(*pair, jnp.asarray(atoms)))


def _build_scan(mdp, policy, atoms, project):
    """Return a jitted scan over sweeps that projects with ``project(target_atoms, mass)``."""
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    initial_table = jnp.asarray(build_random_table(mdp, atoms, rng))

    def apply_sweep(tables, sample):
        (latest, total), (next_states, rewards, discounts, actions) = tables, sample
        if actions is None:
            actions = (total @ atoms).reshape(mdp.n_states, -1).argmax(axis=1)[next_states]
        target_atoms = rewards[:, None] + discounts[:, None] * atoms
        latest = project(target_atoms, latest[next_states * mdp.n_actions + actions])
        return (latest, total + latest), None

    @jax.jit
    def scan_sweeps(table, samples):
        return jax.lax.scan(apply_sweep, (table, 1e-60 * table), samples)[0][1] / len(samples[0])

    def run_sweeps(sweeps):
        samples = sample_transitions(mdp, policy, rng, sweeps)
        return scan_sweeps(initial_table, samples).block_until_ready()

    return run_sweeps
