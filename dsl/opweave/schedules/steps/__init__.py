"""`steps`: the stores of an ordered loop."""
