"""Benchmarks and developer commands. Run each as `python -m tools.NAME` in the checkout."""
