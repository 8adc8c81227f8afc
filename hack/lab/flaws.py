"""Drivers that load cleanly and take their machine down later, as the worst real ones do."""

import time
from dataclasses import dataclass
from typing import Literal

from hack.lab.machine import Machine

# The node label that says what hardware a machine has.
HARDWARE = "example.com/hardware"


@dataclass(frozen=True)
class Flaw:
    """Some seconds after each load of an image, the machine hangs, or panics and boots again."""

    # The image's name, or a part of it.
    image: str
    effect: Literal["hang", "panic"]
    after: float
    # If set, other machines run the image with no harm.
    hardware: str = ""
    kernel: str = ""

    def strikes(self, machine: Machine) -> bool:
        return (
            machine.up
            and self.hardware in ("", machine.hardware)
            and self.kernel in ("", machine.kernel)
            and any(self.image in image for _, image, _ in machine.loaded.values())
            and time.monotonic() >= machine.loaded_at + self.after
        )
