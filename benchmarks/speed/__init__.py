"""Speed benchmarks: one module per subject, whose `run_benchmarks()` yields `Comparison`s."""
