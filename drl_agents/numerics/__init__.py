"""Graph algorithms, linear solvers, the thread pool and tolerances. Nothing here knows an MDP."""
