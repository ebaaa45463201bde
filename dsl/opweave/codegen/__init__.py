"""Writes C++: the hooks of each kernel, and the module around them. Private."""
