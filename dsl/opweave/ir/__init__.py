"""The intermediate representation: expressions, and the loop nests that store them. Private."""
