"""All that the operator knows of Intel's GPUs, their operands, and Intel's own operator."""
