"""Runs on the node, privileged and with no API token. Standard library only."""
