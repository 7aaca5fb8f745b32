"""Storage of baselines, and comparison of a run with a baseline."""
