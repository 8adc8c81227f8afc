"""Which driver a kernel gets, the revisions of a policy's driver settings, and which revision is wanted."""
