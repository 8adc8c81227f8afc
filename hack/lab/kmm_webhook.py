"""KMM's real webhook, which checks every Module that is written to the lab."""

import base64
import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from api import Json, kinds
from hack.lab.lab import KMM_MANAGER, Lab
from hack.lab.process import Process, wait_for

_HOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
# KMM's default. It is free, since the lab has the network namespace to itself.
_PORT = 9443


def _require_loopback_only() -> None:
    addresses = json.loads(subprocess.check_output(["ip", "-json", "address"]))
    if others := [link["ifname"] for link in addresses if link["addr_info"] and link["ifname"] != "lo"]:
        raise RuntimeError(
            f"KMM's webhook would listen on {', '.join(others)}. "
            "Use `make test-node`, which runs the lab in a network namespace with only loopback."
        )


def _registration(lab: Lab) -> Json:
    group, version = kinds.MODULE.api_version.split("/")
    rule = {"apiGroups": [group], "apiVersions": [version], "resources": [kinds.MODULE.plural]}
    hook = {
        "name": "vmodule.kb.io",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "rules": [{**rule, "operations": ["CREATE", "UPDATE"]}],
        "clientConfig": {
            "url": f"https://127.0.0.1:{_PORT}/validate-kmm-sigs-x-k8s-io-v1beta1-module",
            "caBundle": base64.b64encode(lab.certificate.read_bytes()).decode(),
        },
    }
    return {"metadata": {"name": "kmm"}, "webhooks": [hook]}


def _refuses_a_bad_module(lab: Lab) -> bool:
    """The CRD allows a name of this length, and only the webhook does not."""
    module = {
        "apiVersion": kinds.MODULE.api_version,
        "kind": kinds.MODULE.name,
        "metadata": {"name": "x" * 60},
        "spec": {"selector": {}},
    }
    return "denied the request" in lab.try_request("POST", kinds.MODULE.path("default"), module, dryRun="All")


@contextmanager
def kmm_webhook(lab: Lab) -> Iterator[None]:
    """Runs the `webhook-server` beside KMM_MANAGER. Call `lab.install_kmm` first: the two share their settings."""
    _require_loopback_only()
    # It looks for its certificate under TMPDIR. The API server's own will do, since that names 127.0.0.1.
    (certificates := lab.folder / "k8s-webhook-server/serving-certs").mkdir(parents=True)
    for suffix in (".crt", ".key"):
        shutil.copy(lab.certificate.with_suffix(suffix), certificates / f"tls{suffix}")
    server = Process(
        [Path(KMM_MANAGER).with_name("webhook-server"), "--config=kmm", "--enable-module"],
        lab.folder / "kmm-webhook.log",
        {"OPERATOR_NAMESPACE": "default", "KUBECONFIG": str(lab.kubeconfig), "TMPDIR": str(lab.folder)},
    )
    try:
        lab.client.request("POST", _HOOKS, _registration(lab))
        wait_for(lambda: _refuses_a_bad_module(lab), "KMM's webhook")
        yield
    finally:
        server.stop()
