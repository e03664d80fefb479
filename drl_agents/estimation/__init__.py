"""Estimation from samples: the empirical model, the bootstrap and selection bias."""
