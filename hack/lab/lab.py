"""A control plane with simulated nodes, the operator installed, and KMM on request."""

import json
import logging
import os
import shutil
import sys
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import ClassVar, Self

from api import Json, kinds, labels
from controller.install import manifests
from controller.kube.client import path_of
from controller.objects.manifests import manifest
from hack.lab import crds
from hack.lab.control_plane import ControlPlane
from hack.lab.kmm import StandInKMM
from hack.lab.kubelet import Kubelet
from hack.lab.machine import Machine
from hack.lab.process import Process, free_port, wait_for

NAMESPACE = manifests.DEFAULT_NAMESPACE
AGENT_IMAGE = "localhost/kmod-operator:lab"
COMMAND = Path(sys.executable).with_name(labels.OPERATOR)
# The path of a real KMM manager, to run in place of the stand-in. It needs UPSTREAM_CRDS.
KMM_MANAGER = os.environ.get("KMM_MANAGER", "")
KMM_WORKER_IMAGE = "localhost/kmm-worker:lab"
# The simulators' watches break whenever a lab stops.
logging.getLogger("controller.kube.cache").setLevel(logging.ERROR)


class Operator(Process):
    def __init__(
        self, plane: ControlPlane, *flags: str, server: str = "", environment: dict[str, str] | None = None
    ) -> None:
        self.metrics_port, self.probe_port = free_port(), free_port()
        self.kubeconfig = kubeconfig = plane.write_kubeconfig(
            f"operator-{self.probe_port}", plane.token(NAMESPACE, labels.OPERATOR), server
        )
        command = [
            *(
                str(COMMAND),
                "run",
                f"--kubeconfig={kubeconfig}",
                f"--namespace={NAMESPACE}",
                f"--agent-image={AGENT_IMAGE}",
            ),
            f"--metrics-bind-address=127.0.0.1:{self.metrics_port}",
            f"--health-probe-bind-address=127.0.0.1:{self.probe_port}",
        ]
        super().__init__([*command, *flags], plane.folder / f"operator-{self.probe_port}.log", environment or {})

    def probe(self, path: str) -> int:
        with closing(HTTPConnection("127.0.0.1", self.probe_port, timeout=30)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    def is_ready(self) -> bool:
        return self.probe("/readyz") == 200


class Lab(ControlPlane):
    # Those of this process that have started and not stopped.
    live: ClassVar[list["Lab"]] = []

    def __init__(
        self,
        definitions: list[Json] | None = None,
        *,
        api_flags: tuple[str, ...] = (),
        controllers: str = "",
        controller_flags: tuple[str, ...] = (),
    ) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="kmod-lab-")))
        self._definitions, self._api_flags, self._controllers = definitions or [], api_flags, controllers
        self._controller_flags = controller_flags
        self.kmm: StandInKMM | Process | None = None
        self.kubelet: Kubelet
        self.operators: list[Operator] = []

    def __enter__(self) -> Self:
        Lab.live.append(self)
        try:
            self.start_api(*self._api_flags)
            self.install([*self.first_manifests(), *self._definitions])
            self.start_controllers(self._controllers, *self._controller_flags)
            self.kubelet = self.make_kubelet()
            self.kubelet.start()
            wait_for(
                lambda: self.client.get(kinds.SERVICE_ACCOUNT.path(NAMESPACE, "default")), "the controller manager"
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        Lab.live.remove(self)
        for operator in self.operators:
            operator.stop()
        self.stop_kmm()
        if hasattr(self, "kubelet"):
            self.kubelet.stop()
        self.stop()
        shutil.rmtree(self.folder)

    def make_kubelet(self) -> Kubelet:
        return Kubelet(self.client)

    def first_manifests(self) -> list[Json]:
        """What installs the operator when the lab starts, without its Deployment."""
        return manifests.everything(NAMESPACE, AGENT_IMAGE)[:-1]

    def install(self, objects: list[Json]) -> None:
        for obj in objects:
            self.client.apply(obj, "lab")
        for obj in objects:
            if obj["kind"] == kinds.CRD.name:
                spec = obj["spec"]
                version = next(version["name"] for version in spec["versions"] if version["storage"])
                path = f"/apis/{spec['group']}/{version}/{spec['names']['plural']}"
                wait_for(lambda path=path: self.client.get(path), path)  # type: ignore[misc]

    def start_operator(self, *flags: str, server: str = "", environment: dict[str, str] | None = None) -> Operator:
        self.operators.append(Operator(self, *flags, server=server, environment=environment))
        return self.operators[-1]

    def start_kmm(self) -> None:
        if not KMM_MANAGER:
            self.kmm = StandInKMM(self.client)
            self.kmm.start()
            return
        config = {"healthProbeBindAddress": "0", "leaderElection": {"enabled": False}, "metrics": {"bindAddress": "0"}}
        self.client.apply(
            manifest(kinds.CONFIG_MAP, "kmm", "default", data={"controller_config.yaml": json.dumps(config)}), "lab"
        )
        environment = {f"RELATED_IMAGE_{role}": f"kmm-{role.lower()}:lab" for role in ("BUILD", "SIGN")}
        environment["RELATED_IMAGE_WORKER"] = KMM_WORKER_IMAGE
        environment |= {"OPERATOR_NAMESPACE": "default", "KUBECONFIG": str(self.write_kubeconfig("kmm"))}
        self.kmm = Process([KMM_MANAGER, "--config=kmm"], self.folder / "kmm.log", environment)

    def stop_kmm(self) -> None:
        if self.kmm:
            self.kmm.stop()
            self.kmm = None

    def install_kmm(self) -> None:
        self.install(crds.kmm())
        self.start_kmm()

    def remove(self, objects: list[Json]) -> None:
        for obj in objects:
            self.client.delete(path_of(obj))
        wait_for(lambda: not any(self.client.get(path_of(obj)) for obj in objects), "objects to go")

    def add_node(
        self,
        name: str,
        kernel: str,
        node_labels: Json | None = None,
        taints: list[Json] | None = None,
        **status: object,
    ) -> Machine:
        machine = Machine(name, kernel)
        self.kubelet.add_node(machine, node_labels or {}, taints or [], status)
        return machine
