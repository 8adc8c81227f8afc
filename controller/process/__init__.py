"""The controller as a process: election, the loop, probes and the log."""
