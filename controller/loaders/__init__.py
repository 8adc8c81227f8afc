"""The ways of getting a driver into a kernel. A loader carries out what the operator decided, and decides nothing."""
