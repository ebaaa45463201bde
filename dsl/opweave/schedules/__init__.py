"""How stages become kernels: the schedules, their cost models and the planner. Private."""
