"""The spec language. Its public names are exported by `opweave`."""
