"""What the objects that the operator makes have in common."""
