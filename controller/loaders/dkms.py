"""The container that compiles a DKMS driver's modules for the agent, unless the node has kept them."""

from api import Json
from api.v1alpha1.kernel_module import BuildLimits, canonical
from controller.drivers.resolve import Driver
from controller.objects import build_limits
from controller.objects.agent_pod import INIT_RESOURCES, WORK_MOUNT
from controller.objects.manifests import LOCKED_DOWN, HostPath, literal
from controller.snapshot.pod import COPY_CONTAINER
from controller.stored.digests import content_hash

LIMIT_SECONDS = 3600
# Headers name each other, and their tools, by the host's absolute paths, so those are linked into the container.
# It ends well whatever happens, and the agent reports what it has left in /work. SELinux would let it see that a build
# is kept, and not read it.
_SCRIPT = r"""kernel=$1 kept=$2 firmware=$3 limit=$4 jobs=$5
fail() { echo "$1" > /work/failed; [ -z "$2" ] || echo "$2" >> /work/log; cat /work/log; exit 0; }
rm -rf /work/failed /work/log /work/modules /work/dkms; mkdir -p /work/modules /work/dkms
if [ -n "$firmware" ] && [ -d "$firmware" ]; then cp -RfL "$firmware/." /work/firmware; fi
if [ -d "$kept" ]; then exit 0; fi

set -- /usr/src/*/dkms.conf
[ $# = 1 ] && [ -f "$1" ] || fail ImageUnusable "The image must have exactly one /usr/src/*/dkms.conf."
mkdir -p /usr/src/kernels
for path in /host/usr/src/linux-* /host/usr/src/kernels/* /host/usr/lib/linux-kbuild-*; do
  if [ -e "$path" ] && [ ! -e "${path#/host}" ]; then ln -s "$path" "${path#/host}"; fi
done
headers=/lib/modules/$kernel/build
[ -f "$headers/Makefile" ] || fail HeadersMissing "The node has no $headers/Makefile."
name=$(bash -c '. "$0" >/dev/null 2>&1; echo "$PACKAGE_NAME"' "$1")
source=${1%/dkms.conf}
# dkms would sign with a key that it invents. The node's own is for the agent alone.
mkdir -p /etc/dkms; echo sign_file=/nonexistent >> /etc/dkms/framework.conf
# The variable is what nproc prints, which many a dkms.conf asks.
OMP_NUM_THREADS=$jobs timeout "$limit" dkms build -j "$jobs" -m "$name" -v "${source#/usr/src/"$name"-}" -k "$kernel" \
  --dkmstree /work/dkms --kernelsourcedir "$headers" > /work/log 2>&1
case $? in
  0) cp /work/dkms/*/*/"$kernel"/*/module/*.ko* /work/modules 2>> /work/log || fail CompileFailed ;;
  124) echo "It was stopped after $limit seconds." > /work/log; fail CompileFailed ;;
  *) cat /work/dkms/*/*/build/make.log >> /work/log; fail CompileFailed ;;
esac
rm -rf /work/dkms
"""
HOST_USR = HostPath("host-usr", "/usr", "/host/usr", read_only=True)
_STORE = "/var/lib/kmod-operator"


def build_key(driver: Driver) -> str:
    """Identifies a compiled build on the node.

    Parameters and the like are left out, since they change nothing in it.
    """
    return content_hash([driver.kernel, driver.image])


def container(driver: Driver, limits: BuildLimits) -> Json:
    kept = f"{_STORE}/dkms/{canonical(driver.module)}/{build_key(driver)}"
    arguments = driver.kernel, kept, driver.firmware, str(LIMIT_SECONDS), str(limits.jobs)
    return {
        "name": COPY_CONTAINER,
        "image": driver.image,
        "imagePullPolicy": driver.pull_policy,
        "command": literal(["/bin/sh", "-c", f"{build_limits.GIVE_WAY}\n{_SCRIPT}", "dkms", *arguments]),
        "resources": build_limits.resources(limits, INIT_RESOURCES["requests"]),
        "securityContext": {**LOCKED_DOWN, "readOnlyRootFilesystem": False, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            WORK_MOUNT,
            HOST_USR.volume_mount(),
            {"name": "host-modules", "mountPath": "/lib/modules", "readOnly": True},
            {"name": "state", "mountPath": _STORE, "readOnly": True},
        ],
    }
