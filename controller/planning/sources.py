"""All that the loaders and the operands add to what is watched."""

from controller.loaders import registry as loaders
from controller.operands import registry as operands

SOURCES = operands.SOURCES.joined(loaders.SOURCES)
