"""One handler for each phase. Each returns at the first rule that applies, with that rule's reason."""
