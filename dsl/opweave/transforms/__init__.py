"""Passes from a specialized body to one that computes the same, in the forms that schedules match."""
