"""A real etcd, API server, controller manager and scheduler, on loopback."""

import json
import os
import secrets
import subprocess
from datetime import datetime
from pathlib import Path

from api import Json
from controller.kube.client import ApiError, Client
from hack.lab import tools
from hack.lab.process import Process, clean_environment, free_port, wait_for

QPS = 500
# The path of an etcd to run in place of conda-forge's, which is older than any that a cluster should have.
ETCD = os.environ.get("ETCD", "")
# Nothing listens here. It is the address of the kubernetes Service, which a test guest's emulated network forwards.
SERVICE_ADDRESS = "10.0.2.97"
_CONTROLLERS = "daemonset,job,garbagecollector,serviceaccount,namespace,disruption,resource-claim-controller"
_WRITES = ["create", "update", "patch", "delete", "deletecollection"]


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        self.folder, self.bin = folder, tools.programs(tools.CONTROL_PLANE)
        self.port, self.etcd_port = free_port(), free_port()
        self.certificate = folder / "certificates/apiserver.crt"
        self.processes: dict[str, Process] = {}
        self._tokens = {user: secrets.token_hex(16) for user in ("admin", "kmm")}

    def run(self, name: str, *arguments: str) -> None:
        program = ETCD if ETCD and name == "etcd" else self.bin / name
        # Collecting garbage less often trades memory for CPU, of which a lab has less.
        self.processes[name] = Process([program, *arguments], self.folder / f"{name}.log", {"GOGC": "300"})

    def start_api(self, *extra: str) -> None:
        folder, key, etcd = self.folder, self.folder / "accounts.key", f"http://127.0.0.1:{self.etcd_port}"
        self.run(
            "etcd",
            f"--data-dir={folder}/etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        )
        subprocess.run([self.bin / "openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        (folder / "tokens.csv").write_text("".join(f"{t},{u},{u},system:masters\n" for u, t in self._tokens.items()))
        audited = [{"userGroups": ["system:serviceaccounts"]}, {"users": ["kmm"]}]
        rules = [{"level": "Metadata", "verbs": _WRITES, **who} for who in audited]
        audit = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules}
        (folder / "audit.json").write_text(json.dumps(audit))
        self.run(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            f"--advertise-address={SERVICE_ADDRESS}",
            f"--secure-port={self.port}",
            f"--cert-dir={self.certificate.parent}",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=TaintNodesByCondition",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--service-cluster-ip-range=10.0.2.96/27",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--audit-policy-file={folder}/audit.json",
            f"--audit-log-path={folder}/audit.log",
            "--audit-log-maxsize=0",
            *extra,
        )
        wait_for(lambda: self.certificate.with_suffix(".key").stat().st_size, "the API server's certificate")
        self.kubeconfig = self.write_kubeconfig("admin")
        self.client = Client.from_kubeconfig(str(self.kubeconfig))
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        wait_for(lambda: self.kubectl("get", "--raw=/readyz").returncode == 0, "the API server", 120, every=0.4)

    def start_controllers(self, extra: str = "", *flags: str) -> None:
        """After the CRDs, since the garbage collector looks for new ones only twice a minute."""
        common = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        speed = (f"--kube-api-qps={QPS}", f"--kube-api-burst={2 * QPS}")
        ca = f"--root-ca-file={self.certificate}"
        self.run("kube-controller-manager", *common, *speed, ca, f"--controllers={_CONTROLLERS}{extra}", *flags)
        self.run("kube-scheduler", *common, *speed)

    def write_kubeconfig(self, user: str, token: str = "", server: str = "") -> Path:
        cluster = {"server": server or f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token or self._tokens[user]}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
        }
        path = self.folder / f"{user}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def kubectl(self, *arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        command = [str(self.bin / "kubectl"), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/kubectl"]
        environment = clean_environment()
        return subprocess.run([*command, *arguments], input=stdin, capture_output=True, text=True, env=environment)

    def token(self, namespace: str, account: str, **spec: object) -> str:
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return str(self.client.request("POST", path, {"spec": {"expirationSeconds": 86400, **spec}})["status"]["token"])

    def writes(self, user: str, since: float = 0) -> list[Json]:
        """By the time that each arrived, since a write can be seen before it is in the audit log."""
        with (self.folder / "audit.log").open("rb") as log:
            return [
                event
                for event in (json.loads(line) for line in log if line.endswith(b"\n"))
                if event["user"]["username"].endswith(user)
                and datetime.fromisoformat(event["requestReceivedTimestamp"]).timestamp() >= since
            ]

    def try_request(self, method: str, path: str, body: object = None, **query: str) -> str:
        """The server's refusal, or nothing."""
        try:
            self.client.request(method, path, body, query=query)
        except ApiError as error:
            return str(error)
        return ""

    def stop(self) -> None:
        for process in reversed(self.processes.values()):
            process.stop()
