"""What a user writes and reads. Nothing here does I/O."""

from typing import Any

VERSION = "0.3.0"
# Releases that share this have the same CRD and stored formats, so each can replace another.
SERIES = VERSION.rpartition(".")[0]

Json = dict[str, Any]
