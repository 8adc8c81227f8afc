"""One node: what has happened to it, what it should run, and its next step. Knows no loader and no vendor."""
