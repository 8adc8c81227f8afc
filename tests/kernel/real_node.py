"""What the tests on the real node share: the operator runs there, from its image and shipped manifests."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import yaml

from hack.lab.kmm_webhook import kmm_webhook
from hack.lab.lab import KMM_MANAGER, Lab
from hack.lab.process import wait_for
from hack.vm import images
from hack.vm.kernels import kernel
from hack.vm.node import NAME, RealNode
from hack.vm.prepare import image_store
from tests.fleet import Fleet, cli

NODE = SimpleNamespace(name=NAME)
CONTROLLERS = ",deployment,replicaset,root-ca-cert-publisher"


def install_operator(lab, environment, **deployment):
    objects = list(yaml.safe_load_all(cli("manifests", "--image", images.OPERATOR).stdout))
    objects[-1]["spec"] |= deployment
    (container,) = objects[-1]["spec"]["template"]["spec"]["containers"]
    # Under emulation it needs longer to start, and to renew its Lease.
    variables = {"KMOD_LEASE_SECONDS": "120", **environment}
    kept = [each for each in container["env"] if each["name"] not in variables]
    container["env"] = kept + [{"name": name, "value": value} for name, value in variables.items()]
    container["livenessProbe"] |= {"timeoutSeconds": 30, "failureThreshold": 30}
    lab.install(objects)


@contextmanager
def start_cluster(folder, store=None, forwards=None, environment=None):
    """A lab and its one node. With KMM_MANAGER it has real KMM too, and otherwise not even KMM's CRDs."""
    with ExitStack() as stack:
        lab = stack.enter_context(Lab(controllers=CONTROLLERS))
        if KMM_MANAGER:
            lab.install_kmm()
            stack.enter_context(kmm_webhook(lab))
        guest = RealNode(folder, lab, kernel("6.12"), store or image_store(), forwards or {})
        stack.callback(guest.stop)
        install_operator(lab, environment or {}, replicas=1)
        yield SimpleNamespace(lab=lab, guest=guest)


def fleet_on(cluster, loader):
    """A new fleet, which takes the node over from any earlier one."""
    fleet = Fleet(cluster.lab, loader)
    fleet.guest = cluster.guest
    wait_for(lambda: fleet.patch_node(NODE, {"pool": fleet.pool, "fleet": fleet.pool}) or True, "the node", 200)
    return fleet


def driver(build):
    return {"image": f"localhost/kt:{build}-${{KERNEL_FULL_VERSION}}"}


def until(fleet, condition, what):
    try:
        return wait_for(condition, what, 600, every=0.5)
    except TimeoutError:
        listing = fleet.lab.kubectl("get", "clusterpolicy,pods,events", "-A", "-o", "wide").stdout[-6000:]
        logs = fleet.guest.attempt("tail -n 15 /var/log/kubelet.log /var/log/pods/*/*/*.log")[1][-8000:]
        pytest.exit(f"the story cannot go on without {what}\n{listing}\n{logs}", 1)
