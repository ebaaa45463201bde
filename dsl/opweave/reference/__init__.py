"""The float64 evaluator: what a spec means, and how far a kernel may be from it. Private."""
