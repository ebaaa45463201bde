"""Passes from a specialized body to one that computes the same, in the patterns that schedules match."""
