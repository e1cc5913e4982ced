"""Synthetic data, reference implementations and camera servers for tests and benchmarks."""
