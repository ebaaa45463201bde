"""Rebuilds the cost model of contractions: `make timings` measures, and `make costs` fits. All of it is private."""
