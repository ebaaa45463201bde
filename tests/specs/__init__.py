"""Specs that Hypothesis writes, and plain Python to say what they should compute."""
