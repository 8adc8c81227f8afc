"""The node's way to the API server. Nobody can reach a node that has lost it, so a swap must not cost it that."""

import os
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from controller.agent import kernel, links, system
from controller.agent.kernel import Failure

CUT_OFF, API_SERVER_AWAY = "CutOff", "APIServerAway"
# Long enough for a link to negotiate, a switch to forward and DHCP to answer.
PATIENCE_SECONDS = 60.0
# It needs no token, and carries more than one packet each way.
_HANDSHAKE = "import ssl, sys; ssl.get_server_certificate((sys.argv[1], int(sys.argv[2])), timeout=5)"
# A NetworkPolicy may close the pod's network, and leave the host's open.
_NETWORKS = {"pod": (), "host": ("nsenter", f"--net={system.NETWORK}", "--")}


def _answers(network: str) -> bool:
    """The kubelet gives every container the address of the kubernetes Service."""
    address = os.environ.get("KUBERNETES_SERVICE_HOST", ""), os.environ.get("KUBERNETES_SERVICE_PORT", "")
    command = *_NETWORKS[network], sys.executable, "-I", "-S", "-c", _HANDSHAKE, *address
    return all(address) and kernel.run(*command).returncode == 0


def refuse_to_boot_without(modules: Collection[str]) -> None:
    """Nothing could undo that, since nothing of ours would be left on the host."""
    if needed := links.with_no_other_driver(modules):
        raise Failure(CUT_OFF, f"The node would boot with no driver for {', '.join(needed)}, so it is not rebooted.")


@dataclass
class Lifeline:
    # The network in which the API server answered. Empty if it did in none, and then nothing is held against a driver.
    network: str = ""
    links: dict[str, list[list[str]]] = field(default_factory=dict)

    @classmethod
    def before_unloading(cls, modules: Collection[str]) -> "Lifeline":
        return cls(next(filter(_answers, _NETWORKS), ""), links.noted(modules))

    def comes_back(self) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        links.set_up_again(self.links)
        while self.network and not _answers(self.network):
            if time.monotonic() > deadline:
                return False
            time.sleep(1)
        return True

    def confirm(self, what: str) -> None:
        """`what` completes "with ..."."""
        if not self.comes_back():
            message = f"The API server answered before, and with {what} did not for {PATIENCE_SECONDS:.0f} seconds."
            raise Failure(CUT_OFF, message)
