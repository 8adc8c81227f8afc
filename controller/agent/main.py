"""kmod-agent ACTION REQUEST."""

import argparse
import fcntl
import json
import os

from controller.agent import boot, check, driver, keep, kvm, proof, reboot, report, services, udev, unloading
from controller.agent.kernel import STATE, Json
from controller.agent.passthrough import Passthrough
from controller.agent.pci import Bus

_WITH_DETAILS = {"check": check.run, "load": driver.load, "prove": proof.prove}
_WITH_NO_DETAILS = {"keep": keep.keep, "seal": reboot.seal, "reboot": reboot.reboot}


def _stop_or_start(request: Json) -> str:
    if units := request.get("stop"):
        return f"Stopped {', '.join(services.stop(units, request['for'])) or 'nothing'}."
    return f"Still stopped: {', '.join(services.start_again()) or 'nothing'}."


def _act(action: str, request: Json) -> tuple[str, Json]:
    udev.lift_fence()
    boot.take_over()
    if action == "kvm":
        return kvm.enable()
    if action == "passthrough":
        return Passthrough(Bus(), STATE / f"passthrough-{request['owner']}.json").apply(request["devices"])
    if action == "services":
        return _stop_or_start(request), {}
    if action in ("load", "prove"):
        with services.started_afterwards(request["module"], request.get("hostServices", ())):
            return _WITH_DETAILS[action](request)
    if action == "unload":
        with services.started_afterwards(request["module"]):
            return unloading.unload(request), {}
    if action in _WITH_DETAILS:
        return _WITH_DETAILS[action](request)
    return _WITH_NO_DETAILS[action](request), {}


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Changes this node's kernel. The operator's pods run it; people do not."
    )
    parser.add_argument(
        "action", choices=(*_WITH_DETAILS, *_WITH_NO_DETAILS, "unload", "services", "kvm", "passthrough")
    )
    parser.add_argument("request", type=json.loads)
    arguments = parser.parse_args()
    # One agent at a time on a node.
    fcntl.flock(os.open(STATE, os.O_RDONLY), fcntl.LOCK_EX)
    report.run(lambda: _act(arguments.action, arguments.request))
