"""What a simulated node's plugin offers: a count in the Node's status, or the devices of its ResourceSlice."""

from api import Json, kinds
from controller.kube.client import ApiError, Client
from controller.objects.manifests import manifest

RESOURCE, GPUS = "gpu.intel.com/xe", 4
DRA_DEVICES = [{"name": "gpu0"}, {"name": "gpu1"}]


def gpu_slice(node: str) -> Json:
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.intel.com", "nodeName": node, "pool": pool, "devices": DRA_DEVICES}
    return manifest(kinds.RESOURCE_SLICE, node, spec=spec)


def is_dra_plugin(pod: Json) -> bool:
    return "/kubelet-gpu-plugin" in pod["spec"]["containers"][-1].get("command", ())


def is_device_plugin(pod: Json) -> bool:
    """Ours or KMM's. One that is given a command is a placeholder."""
    container = pod["spec"]["containers"][-1]
    return container["name"] in ("intel-gpu-plugin", "device-plugin") and "command" not in container


def is_plugin(pod: Json) -> bool:
    return is_device_plugin(pod) or is_dra_plugin(pod)


def _withheld(pod: Json, gone: bool) -> int:
    return GPUS if gone else int("fewer" in pod["spec"]["containers"][-1]["image"])


class Devices:
    def __init__(self, client: Client) -> None:
        self._client = client
        # By node. A node that has never run a device plugin keeps the count that it was made with.
        self._counts: dict[str, int] = {}
        self._withheld_from_slice: dict[str, int] = {}

    def publish(self, node: str, plugins: list[Json], *, gone: bool) -> None:
        """As with a real kubelet, the count falls to 0 as the device plugin stops, and a slice outlives its plugin."""
        counts = [GPUS - _withheld(pod, gone) for pod in plugins if is_device_plugin(pod)]
        if counts or node in self._counts:
            if (count := max(counts, default=0)) != self._counts.get(node, GPUS):
                self._patch(kinds.NODE.path(name=node) + "/status", {"status": {"allocatable": {RESOURCE: str(count)}}})
            self._counts[node] = count
        for withheld in (_withheld(pod, gone) for pod in plugins if is_dra_plugin(pod)):
            if node in self._counts and node not in self._withheld_from_slice:
                # It takes over from a device plugin. Other nodes have a slice only if a test gives them one.
                self._client.apply(gpu_slice(node), "lab")
                self._withheld_from_slice[node] = 0
            if withheld != self._withheld_from_slice.get(node, 0):
                self._patch(kinds.RESOURCE_SLICE.path(name=node), {"spec": {"devices": DRA_DEVICES[withheld:]}})
                self._withheld_from_slice[node] = withheld

    def _patch(self, path: str, body: Json) -> None:
        try:
            self._client.patch(path, body)
        except ApiError as error:
            if error.status != 404:
                raise
