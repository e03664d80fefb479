"""From a table of logged transitions to a model, a better policy and a risk report."""
