"""An ordinary host with a real containerd and kubelet, joined to the lab by its one link, an e1000e."""

import json
import shutil
from pathlib import Path

from hack.lab.control_plane import SERVICE_ADDRESS, ControlPlane
from hack.vm import images
from hack.vm.debian import run
from hack.vm.guest import DISK, EDU, NVME, Host, only_link
from hack.vm.kernels import Kernel

NAME = "guest"

# Under emulation crun starts a container, or a probe, faster than runc.
_CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
cni.conf_dir = "/shared/cni"
containerd.runtimes.runc = {{runtime_type = "io.containerd.runc.v2", options = {{BinaryName = "crun"}}}}
"""
_POD_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": "10.0.2.128/25", "dataDir": "/run/cni", "routes": [{"dst": "0.0.0.0/0"}]},
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "clusterDNS": ["10.0.2.3"],
    "enableServer": False,
    "localStorageCapacityIsolation": False,
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    # So that the images, which cannot be pulled again, are never collected.
    "imageGCHighThresholdPercent": 100,
}
_UNITS = {
    "lab-containerd": """[Unit]
After=network.target
RequiresMountsFor=/shared
[Service]
Type=notify
ExecStartPre=modprobe -a overlay veth
ExecStartPre=sh -c 'mountpoint -q /var/lib/containerd || mount --mkdir /dev/vdb /var/lib/containerd'
ExecStart=containerd --config /shared/containerd.toml
Delegate=yes
KillMode=process
StandardOutput=append:/var/log/containerd.log
""",
    "kubelet": """[Unit]
Requires=lab-containerd.service
After=lab-containerd.service
[Service]
ExecStart=kubelet --config /shared/kubelet.json --kubeconfig /shared/kubeconfig --node-ip 10.0.2.15 \\
  --housekeeping-interval 10m
Restart=always
StandardOutput=append:/var/log/kubelet.log
""",
}
_JOIN = """
cp /shared/*.service /etc/systemd/system
cp /shared/hostname /etc/hostname; hostname --file /etc/hostname
echo kt_main > /etc/modules-load.d/lab.conf; modprobe kt_main
systemctl add-wants multi-user.target kubelet.service; sync
systemctl start --no-block kubelet
"""


class RealNode(Host):
    def __init__(
        self, folder: Path, plane: ControlPlane, kernel: Kernel, store: Path, forwards: dict[str, int], name: str = NAME
    ) -> None:
        """`forwards` gives the guest further ports of loopback, each as port 443 of an address."""
        self.name, link = name, only_link(folder, {SERVICE_ADDRESS: plane.port} | forwards)
        run("cp", "--sparse=always", store, folder / "store")
        hardware = f"{link} -drive file={folder}/store,{DISK} {EDU} {NVME}"
        super().__init__(folder, kernel, hardware=hardware, arguments="modprobe.blacklist=nvme")
        try:
            self._configure(plane)
            self.run(_JOIN)
        except BaseException:
            self.stop()
            raise

    def _configure(self, plane: ControlPlane) -> None:
        kubeconfig = json.loads(plane.kubeconfig.read_text())
        kubeconfig["clusters"][0]["cluster"] = {
            "server": f"https://{SERVICE_ADDRESS}",
            "certificate-authority": "/shared/ca.crt",
        }
        shutil.copy(plane.certificate, self.shared / "ca.crt")
        (self.shared / "cni").mkdir()
        files = {
            "containerd.toml": _CONTAINERD,
            "hostname": self.name,
            "cni/pods.conf": json.dumps(_POD_NETWORK),
            "kubelet.json": json.dumps(_KUBELET),
            "kubeconfig": json.dumps(kubeconfig),
        }
        for name, content in (files | {f"{name}.service": unit for name, unit in _UNITS.items()}).items():
            (self.shared / name).write_text(content)
