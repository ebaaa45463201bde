"""`gather` and `scatter`: sums of rows that the data choose."""
