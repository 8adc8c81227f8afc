"""What the operator keeps of the cluster: small, immutable and comparable."""
