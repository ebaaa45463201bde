"""Calls: argument checks, compilation, launches and the torch registration. Private, but for `Op` and `Plan`."""
