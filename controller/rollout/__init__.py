"""The fleet's side of a change: which nodes may go, and the verdict on a revision. Knows no loader and no vendor."""
