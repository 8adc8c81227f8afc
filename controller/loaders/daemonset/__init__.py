"""The operator's own loader: a DaemonSet for each driver, whose pod loads it and then only sleeps."""
