"""opweave in other libraries. Each has a module of its own, and an extra that installs what it needs."""
