"""Plots with seaborn. Each draws on an `Axes`, by default the current one, and returns it."""
