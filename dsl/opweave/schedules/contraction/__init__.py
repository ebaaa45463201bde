"""`tiled`, `stream` and `library`: matrix products."""
