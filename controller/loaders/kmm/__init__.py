"""All that the operator knows of KMM, Kernel Module Management."""
