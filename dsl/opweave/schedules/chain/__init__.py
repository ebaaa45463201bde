"""`chain`: attention and its relatives."""
