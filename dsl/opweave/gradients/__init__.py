"""Derives a backward from a traced body. It is an ordinary body, which the same passes and schedules take."""
