"""The watches, and the little that is kept of each object: small, immutable and comparable."""
