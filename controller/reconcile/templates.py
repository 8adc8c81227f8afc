"""Asks the API server about each new pod template in a dry run, so that no pod is stopped for one that it refuses."""

from api import Json, kinds, labels
from controller.kube.client import APPLY, ApiError, Client, path_of
from controller.objects.manifests import manifest
from controller.operands.own.daemon_sets import default_account
from controller.operands.own.settings import unwritten
from controller.snapshot.policy import names_of
from controller.snapshot.snapshot import Snapshot

_DRY_RUN = {"dryRun": "All", "fieldManager": labels.OPERATOR}
_LONGEST_WORDS = 900


def refused_templates(client: Client, snapshot: Snapshot) -> dict[str, str]:
    """The API server's words, by the operand's version. One that has a DaemonSet has been asked about before."""
    refused = {}
    for policy in snapshot.policies.values():
        for version, daemon_set in unwritten(policy, snapshot):
            if words := _verdict(client, daemon_set, names_of(policy.name, snapshot.settings.namespace)):
                refused[version] = words
                break
    return refused


def _verdict(client: Client, daemon_set: Json, names: labels.Names) -> str:
    """Admission judges only pods, so a DaemonSet can be accepted and never make one."""
    try:
        client.request("PATCH", path_of(daemon_set), daemon_set, content_type=APPLY, query=_DRY_RUN)
        client.request("POST", kinds.POD.path(names.namespace), _pod(daemon_set, names), query=_DRY_RUN)
    except ApiError as error:
        return str(error)[:_LONGEST_WORDS]
    return ""


def _pod(daemon_set: Json, names: labels.Names) -> Json:
    template = daemon_set["spec"]["template"]
    spec = dict(template["spec"])
    if spec.get("serviceAccountName") == default_account(names):
        # That is made together with the DaemonSet.
        del spec["serviceAccountName"]
    pod = manifest(kinds.POD, daemon_set["metadata"]["name"], names.namespace, spec=spec)
    pod["metadata"] |= template["metadata"]
    return pod
