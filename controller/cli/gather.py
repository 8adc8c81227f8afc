"""The gather command: one archive for a bug report."""

import io
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import click

from api import VERSION, Json, kinds, labels
from api.kinds import Kind
from controller.cli import options
from controller.cli.files import to_yaml
from controller.cli.redaction import Redaction
from controller.install.manifests import DEFAULT_NAMESPACE, SELECTOR
from controller.kube.client import ApiError, Client

_MOST_PODS_WITH_LOGS, _LOG_LINES, _LOG_BYTES = 200, "2000", "1000000"
_EVERYWHERE = (kinds.POLICY, kinds.NODE, kinds.MODULE, kinds.NODE_MODULES)
_IN_OUR_NAMESPACE = (
    *(kinds.REVISION, kinds.MODULE_IMAGES, kinds.DEPLOYMENT, kinds.LEASE),
    *(kinds.DAEMON_SET, kinds.JOB, kinds.POD, kinds.EVENT),
)
_NODE_STATUS = ("conditions", "nodeInfo", "allocatable")


def _is_the_operator(pod: Json) -> bool:
    return bool(SELECTOR.items() <= pod["metadata"].get("labels", {}).items())


def _is_ours(obj: Json) -> bool:
    """The namespace may be shared."""
    keys = obj["metadata"].get("labels", {})
    return _is_the_operator(obj) or any(key.startswith((labels.PREFIX, labels.KMM_PREFIX)) for key in keys)


def _is_well(pod: Json) -> bool:
    conditions = pod.get("status", {}).get("conditions", ())
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def _node(obj: Json) -> Json:
    annotations = obj["metadata"].get("annotations", {})
    ours = {key: value for key, value in annotations.items() if key.startswith(labels.PREFIX)}
    status = {key: value for key, value in obj.get("status", {}).items() if key in _NODE_STATUS}
    return obj | {"metadata": obj["metadata"] | {"annotations": ours}, "status": status}


class _Gathering:
    def __init__(self, client: Client, namespace: str | None) -> None:
        self._client, self.unread = client, list[str]()
        try:
            self._namespace = options.find_settings(client, namespace).namespace
        except ApiError as error:
            if error.status == 0:
                raise
            self._namespace = namespace or DEFAULT_NAMESPACE
            self.unread.append(f"the operator's Deployment, so namespace {self._namespace} is taken: {error}")

    def _list(self, kind: Kind, namespace: str = "", **query: str) -> list[Json]:
        try:
            return list(self._client.items(kind.path(namespace), **query))
        except ApiError as error:
            # KMM need not be installed.
            if error.status != 404 or kind not in kinds.KMM:
                self.unread.append(f"{kind.plural}: {error}")
            return []

    def files(self) -> Iterator[tuple[str, str]]:
        found = {kind: self._list(kind) for kind in _EVERYWHERE}
        found |= {kind: self._list(kind, self._namespace) for kind in _IN_OUR_NAMESPACE}
        found[kinds.NODE] = list(map(_node, found[kinds.NODE]))
        for kind in (kinds.DEPLOYMENT, kinds.DAEMON_SET, kinds.JOB, kinds.POD):
            found[kind] = [obj for obj in found[kind] if _is_ours(obj) or _is_of_a_policy(obj)]
        for about in (kinds.POLICY, kinds.NODE):
            found[kinds.EVENT] += self._list(kinds.EVENT, "default", fieldSelector=f"involvedObject.kind={about.name}")
        redaction = Redaction(found)
        for kind, objects in found.items():
            yield f"{kind.plural}.yaml", to_yaml(map(redaction.of_object, objects))
        for name, log in self._logs(found[kinds.POD]):
            yield f"logs/{name}.log", redaction.of_text(log)

    def _logs(self, pods: list[Json]) -> Iterator[tuple[str, str]]:
        pods = sorted(pods, key=lambda pod: (not _is_the_operator(pod), _is_well(pod)))
        if left_out := pods[_MOST_PODS_WITH_LOGS:]:
            self.unread.append(f"the logs of {len(left_out)} pods, past the first {_MOST_PODS_WITH_LOGS}")
        wanted = [
            (pod["metadata"]["name"], status["name"], previous)
            for pod in pods[:_MOST_PODS_WITH_LOGS]
            for key in ("initContainerStatuses", "containerStatuses")
            for status in pod.get("status", {}).get(key, ())
            for previous in ("", "true")
            if (status.get("restartCount") if previous else "waiting" not in status.get("state", {}))
        ]
        with ThreadPoolExecutor(8) as pool:
            yield from filter(None, pool.map(lambda each: self._log(*each), wanted))

    def _log(self, pod: str, container: str, previous: str) -> tuple[str, str] | None:
        name, path = f"{pod}/{container}{previous and '.previous'}", kinds.POD.path(self._namespace, pod) + "/log"
        try:
            limits = {"tailLines": _LOG_LINES, "limitBytes": _LOG_BYTES}
            return name, self._client.text(path, container=container, previous=previous, **limits)
        except ApiError as error:
            self.unread.append(f"the log of {name}: {error}")
            return None


def _is_of_a_policy(obj: Json) -> bool:
    return any(owner["kind"] == kinds.POLICY.name for owner in obj["metadata"].get("ownerReferences", ()))


def _add(archive: tarfile.TarFile, name: str, text: str) -> None:
    entry, content = tarfile.TarInfo(f"kmod-gather/{name}"), text.encode()
    entry.size, entry.mtime = len(content), int(datetime.now(UTC).timestamp())
    archive.addfile(entry, io.BytesIO(content))


@click.command()
@click.option("-o", "--output", "path", type=click.Path(dir_okay=False, path_type=Path), help="The .tar.gz to write.")
@options.namespace
@options.kubeconfig
@options.context
def gather(path: Path | None, namespace: str | None, kubeconfig: str | None, context: str | None) -> None:
    """Write one archive for a bug report. It needs no running operator.

    It holds no Secret, and no value of a build argument or of an environment variable.
    """
    gathering = _Gathering(options.connect(kubeconfig, context), namespace)
    path = path or Path(f"kmod-gather-{datetime.now(UTC):%Y%m%dT%H%M%SZ}.tar.gz")
    with tarfile.open(path, "w:gz") as archive:
        for name, text in gathering.files():
            _add(archive, name, text)
        unread = [f"could not read {what}" for what in sorted(gathering.unread)]
        _add(archive, "summary.txt", "\n".join([f"kmod-operator {VERSION}", *unread, ""]))
    for line in [*unread[:10], *([f"and {len(unread) - 10} more, in summary.txt"] if len(unread) > 10 else [])]:
        click.echo(f"note: {line}", err=True)
    click.echo(path)
