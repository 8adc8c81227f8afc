"""dependsOn, as far as the node must keep to it alone: after a boot, a dependent's pod can start before its turn.

The operator makes that pod only once the drivers beneath are in, but a reboot may come before it hears of one.
"""

from controller.agent import image, kernel, proof, wanted
from controller.agent.kernel import WORK, Failure, Json
from controller.agent.record import Record


def refuse_out_of_turn(request: Json) -> None:
    """Refuses a load by a pod that was for an earlier boot, or that has come before a driver beneath."""
    if request.get("inThisBootOnly"):
        _refuse_after_a_reboot()
    if awaited := next(filter(_is_yet_to_load, wanted.beneath(request)), None):
        raise Failure("AwaitingDependency", f"It waits for {awaited}, which lies beneath it, to be loaded.")


def _refuse_after_a_reboot() -> None:
    first_boot = WORK / "boot"
    if kernel.read(first_boot) not in ("", kernel.boot_id()):
        raise Failure("OutOfTurn", "The node has rebooted, so the drivers beneath this one must load first.")
    first_boot.write_text(kernel.boot_id())


def _is_yet_to_load(module: str) -> bool:
    """Whether a policy has had that driver on this node, and it is plainly not in the kernel now.

    In any doubt the operator's word stands, since a wrong refusal would leave the node with no driver.
    """
    if Record.of(module).intact or proof.holds(module):
        return False
    has_been_ours = bool(Record.last_of(module).modules) or proof.was_ever_sought(module)
    return has_been_ours and (not kernel.is_loaded(module) or image.host_build_is_running(module))
