"""Multi-seed comparisons of agents, and plots of their results."""
