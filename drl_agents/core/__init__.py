"""Array-level operations of distributional RL, independent of Gymnasium, files and agents."""
