"""Which node runs which driver, and how it gets there. Pure: no I/O, and time is an argument."""
