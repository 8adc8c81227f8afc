"""A cluster in memory for the real planner to act on, and an oracle that judges it by that cluster alone."""
