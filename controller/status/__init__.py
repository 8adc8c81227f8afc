"""What the operator tells of a policy: its status and its metrics."""
