"""The one source of every way to install the operator."""
