"""make bench: each figure beside its baseline from the same run. docs/performance.md has the method."""
