"""Cuts a body into regions, and orders their kernels into a program. Private."""
