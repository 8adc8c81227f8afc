"""A `version` with no upgradePolicy: the admin moves each node with KMM's version label, on either loader.

KMM reloads every node on a version at once if that version's settings change, so they must not.
"""

from enum import Enum, auto

from pydantic import ValidationError

from api.v1alpha1.kernel_module import KernelModule
from controller.drivers.history import History
from controller.drivers.proposal import Proposal, RevisionDecision
from controller.drivers.revision import Revision
from controller.loaders.kmm.importing import kernel_module_of
from controller.loaders.kmm.live import LiveKMM
from controller.rollout.managed_node import FoundNode
from controller.snapshot.problem import Problem


class Difference(Enum):
    """How the settings that nodes were given differ from those that the spec has now."""

    NONE = auto()
    # The same drivers, written in another way. KMM would reload for that too.
    WORDING = auto()
    DRIVERS = auto()


def settings_of_version(kmm: LiveKMM, history: History, version: str, loader: str) -> Revision | None:
    """What nodes on this version were given. None if neither a revision nor the Module tells."""
    names = kmm.context.names
    for record in reversed(history.records):
        if record.revision.manual and record.revision.version == version:
            return record.revision.driver_on(loader, manual=True)
    if not kmm.container or kmm.version != version:
        return None
    try:
        return Revision(names, KernelModule.model_validate(kernel_module_of(kmm.container)[0]), loader, manual=True)
    except ValidationError:
        return None


def difference(given: Revision | None, wanted: Revision, nodes: list[FoundNode]) -> Difference:
    found = Difference.NONE
    for kernel, digest in {(each.state.driver.kernel, each.state.driver.digest) for each in nodes}:
        old, new = given and given.driver(kernel), wanted.driver(kernel)
        if digest and (new is None or new.digest != digest):
            return Difference.DRIVERS
        if not old or not new:
            continue
        if (old.digest, old.pull_policy, old.insecure) != (new.digest, new.pull_policy, new.insecure):
            return Difference.DRIVERS
        if old.remove != new.remove:
            found = Difference.WORDING
    return found


def decide(kmm: LiveKMM, proposal: Proposal, nodes: list[FoundNode]) -> RevisionDecision:
    """Decides the revision under an admin's version.

    Nodes on that version keep the settings that they were given, and an edit stalls until the version changes too.
    """
    wanted = proposal.wanted
    on_version = [found for found in nodes if found.state.driver and found.state.driver.version == wanted.version]
    given = settings_of_version(kmm, proposal.history, wanted.version, wanted.loader) if on_version else None
    differs = difference(given, wanted, on_version)
    if differs is Difference.NONE:
        return proposal.roll_out(wanted)
    decision = proposal.roll_out(given) if given else proposal.wait()
    if differs is Difference.WORDING:
        return decision
    message = f"This edit would reload every node on version {wanted.version}. Give it a new version."
    return decision._replace(stalled=Problem("VersionUnchanged", message))
