"""Speed benchmarks against peer libraries, and accuracy benchmarks."""
