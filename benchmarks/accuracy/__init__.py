"""Accuracy benchmarks, each a long-running script: `python -m benchmarks.accuracy.NAME`."""
