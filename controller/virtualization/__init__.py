"""KVM, SR-IOV passthrough and KubeVirt."""
