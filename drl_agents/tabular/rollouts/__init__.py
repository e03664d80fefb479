"""Collectors feed a learner with samples: from sweeps of a model, one env, or a vector env."""
