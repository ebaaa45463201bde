"""`top_k`: the highest standings of each row."""
