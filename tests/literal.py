"""Reference implementations of the paper's equations as loops, to test the vectorised code."""

import numpy as np


def compute_literal_projection(values, probabilities, atoms):
    """Return the categorical projection of equation (4.4), shape (N,)."""
    projected = np.zeros(len(atoms))
    for value, mass in zip(values, probabilities, strict=True):
        if value <= atoms[0]:
            projected[0] += mass
        elif value >= atoms[-1]:
            projected[-1] += mass
        else:
            i = max(i for i, atom in enumerate(atoms) if atom <= value)
            projected[i] += mass * (atoms[i + 1] - value) / (atoms[i + 1] - atoms[i])
            projected[i + 1] += mass * (value - atoms[i]) / (atoms[i + 1] - atoms[i])
    return projected


def compute_literal_backup(probabilities, reward, discount, atoms):
    """Return the projected backup Π_C(r + γZ) of equation (2.4), shape (N,)."""
    return compute_literal_projection([reward + discount * z for z in atoms], probabilities, atoms)
