"""The runtime. It knows Kubernetes, and nothing of drivers."""
