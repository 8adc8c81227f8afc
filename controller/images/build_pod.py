"""The pod of a build Job. Neither the key nor pushSecret is mounted where the Dockerfile's commands run."""

from collections.abc import Sequence

from api import Json
from api.v1alpha1.kernel_module import RegistryTLS
from controller.builder import main as builder
from controller.images.recipe import Recipe
from controller.loaders.build_jobs import AUTHORITIES, PROXY_VARIABLES, Task
from controller.objects import build_limits
from controller.objects.accounts import account_objects
from controller.objects.agent_pod import INIT_RESOURCES, UNPRIVILEGED, WORK_MOUNT, as_argument
from controller.objects.context import PlanContext
from controller.objects.manifests import LOCKED_DOWN, HostPath, literal
from controller.snapshot import pod as pods

IMAGE_VARIABLE = "RELATED_IMAGE_BUILDAH"
DEFAULT_IMAGE = (
    "quay.io/buildah/stable:v1.43.5-immutable@sha256:7c2b605262748ace2c5c57c5550942d0adad57aec82ede3070927722306c0ffb"
)
# buildah needs these to own an image's files, and to map the IDs of the user namespace in which it mounts.
_CAPABILITIES = (
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)
_BUILDAH = {
    "runAsUser": 0,
    "capabilities": {"drop": ["ALL"], "add": [*_CAPABILITIES]},
    # The default profiles forbid unshare and mount.
    "seccompProfile": {"type": "Unconfined"},
    "appArmorProfile": {"type": "Unconfined"},
}
_SIGNER = {**LOCKED_DOWN, "runAsUser": 0, "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE"]}}
_BUILDAH_REQUESTS = {"cpu": "100m", "memory": "64Mi"}
_TOOLKIT_DENIED = "The Driver Toolkit needs pullSecret to have the entries of Secret openshift-config/pull-secret."
_HOST_MODULES = HostPath("host-modules", "/lib/modules", "/host/lib/modules", read_only=True)

# The step's name is $0. All of the admin's text arrives as arguments.
_STEP = f"""[ -e /work/todo ] && [ ! -e /work/failed ] || exit 0
{build_limits.GIVE_WAY}
buildah() {{ command buildah --storage-driver=vfs --root=/work/storage --runroot=/work/run "$@"; }}
{{ (set -e; %s); echo $? > /work/status; }} 2>&1 | tee /work/log
[ "$(cat /work/status)" = 0 ] || echo "$0" > /work/failed
"""
# buildah would raise a command's limits above the container's own, which it may not.
_BUILD = """mkdir -p /work/context /etc/containers/registries.conf.d
echo 'unqualified-search-registries = ["docker.io"]' > /etc/containers/registries.conf.d/00-kmod-operator.conf
files=$(ulimit -Hn) processes=$(ulimit -Hu 2>/dev/null || ulimit -Hp)
[ "$processes" -le 32768 ] 2>/dev/null || processes=32768
set -- "--ulimit=nofile=$files:$files" "--ulimit=nproc=$processes:$processes" "$@"
buildah bud --isolation=chroot --format=docker --tag=localhost/unsigned "$@" /work/context
buildah from --pull-never --format=docker --name=driver localhost/unsigned
buildah mount driver > /work/root"""
_PULL = 'buildah from --format=docker --name=driver "$@"; buildah mount driver > /work/root'
_PUSH = 'buildah config "$1" "$2" driver; shift 2; buildah commit --format=docker "$@"'


def account(context: PlanContext) -> str:
    return context.names.child("builder")


def account_of(context: PlanContext) -> list[Json]:
    return account_objects(context, "builder", account(context), capabilities=_CAPABILITIES, unconfined=True)


def _mount(name: str, path: str) -> Json:
    return {"name": name, "mountPath": path, "readOnly": True}


def _secret(volume: str, name: str) -> Json:
    return {"name": volume, "secret": {"secretName": name}}


def _registry_options(tls: RegistryTLS | None) -> list[str]:
    is_lax = tls is not None and (tls.insecure or tls.insecure_skip_tls_verify)
    return [f"--cert-dir={builder.AUTHORITIES}", *(["--tls-verify=false"] if is_lax else [])]


class BuildPod:
    def __init__(self, context: PlanContext, recipe: Recipe, task: Task, rebuild: int = 0) -> None:
        self._context, self._recipe, self._settings = context, recipe, context.snapshot.settings
        self._builds, self._rebuild, self._limits = task is Task.BUILD, rebuild, build_limits.limits_of(context)
        pull_secret = context.policy.spec.pull_secret
        secrets = {
            builder.PULL_SECRET: pull_secret.name if pull_secret else "",
            builder.PUSH_SECRET: "" if task is Task.LOOK_AGAIN else context.push_secret,
        }
        # By the path at which the look has each.
        self._credentials = {path: name for path, name in secrets.items() if name}

    def spec(self) -> Json:
        recipe, context = self._recipe, self._context
        making = [self._make(), *([self._sign()] if recipe.sign else []), self._push()] if self._builds else []
        asked = {"image": recipe.image} | ({"ifDenied": _TOOLKIT_DENIED} if recipe.uses_the_toolkit else {})
        report = self._own(pods.AGENT_CONTAINER, "report", asked, UNPRIVILEGED)
        return {
            "serviceAccountName": account(context),
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "restartPolicy": "Never",
            "priorityClassName": build_limits.PRIORITY_CLASS,
            **context.pull_secrets,
            "initContainers": [self._look(), *making, report],
            "containers": [report | {"name": pods.MAIN_CONTAINER, "command": ["/bin/true"]}],
            "volumes": self._volumes(),
        }

    def _look(self) -> Json:
        recipe = self._recipe
        request = {
            "image": recipe.image,
            "insecure": recipe.tls.insecure,
            "verify": not recipe.tls.insecure_skip_tls_verify,
            "inputs": recipe.inputs,
            "rebuild": self._rebuild,
            "lacks": recipe.lacks,
            "builds": self._builds,
            "hosts": recipe.hosts,
        }
        mounts = [_mount(path[1:], path) for path in self._credentials]
        mounts += [{"name": path[1:], "mountPath": path} for path in self._auth_folders]
        return self._with_registry_access(self._own(pods.LOOK_CONTAINER, "look", request, UNPRIVILEGED), mounts)

    @property
    def _auth_folders(self) -> tuple[str, ...]:
        return (builder.PULL_AUTH, builder.PUSH_AUTH) if self._builds else ()

    def _own(self, name: str, step: str, request: Json, security: Json) -> Json:
        return {
            "name": name,
            "image": self._settings.agent_image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["kmod-builder", step, as_argument(request)],
            "resources": build_limits.resources(self._limits, INIT_RESOURCES["requests"]),
            "securityContext": security,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [WORK_MOUNT],
        }

    def _buildah(self, name: str, script: str, arguments: list[str], auth: str, mounts: Sequence[Json] = ()) -> Json:
        """`auth` is the folder with its credentials."""
        container = {
            "name": name,
            "image": self._settings.build_variables.get(IMAGE_VARIABLE) or DEFAULT_IMAGE,
            "imagePullPolicy": "IfNotPresent",
            "command": literal(["/bin/sh", "-c", _STEP % script, name, *arguments]),
            "resources": build_limits.resources(self._limits, _BUILDAH_REQUESTS),
            "securityContext": _BUILDAH,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [WORK_MOUNT, *mounts],
        }
        auth_file = f"{auth}/{builder.AUTH_FILE}"
        return self._with_registry_access(container, [_mount(auth[1:], auth)], REGISTRY_AUTH_FILE=auth_file)

    def _with_registry_access(self, container: Json, mounts: list[Json], **variables: str) -> Json:
        given = {name: value for name in PROXY_VARIABLES if (value := self._settings.build_variables.get(name))}
        variables |= given | {name.lower(): value for name, value in given.items()}
        mounts = [_mount("ca", builder.AUTHORITIES), *mounts]
        environment = [{"name": name, "value": literal([value])[0]} for name, value in variables.items()]
        return container | {"env": environment, "volumeMounts": container["volumeMounts"] + mounts}

    def _make(self) -> Json:
        recipe = self._recipe
        if not (build := recipe.build):
            arguments = [*_registry_options(recipe.tls), f"docker://{recipe.unsigned_image}"]
            return self._buildah(pods.BUILD_CONTAINER, _PULL, arguments, builder.PULL_AUTH)
        shown = [_mount(f"secret-{n}", f"/secrets/{name}") for n, name in enumerate(self._build_secrets)]
        arguments = [
            f"--file={builder.DOCKERFILE}/dockerfile",
            *_registry_options(build.base_image_registry_tls),
            # It is what nproc prints, and so sets `make -j$(nproc)`. The image does not keep it.
            *(f"--env=OMP_NUM_THREADS={self._limits.jobs}", "--unsetenv=OMP_NUM_THREADS"),
            *(f"--build-arg={name}={value}" for name, value in recipe.arguments.items()),
            *(f"--volume=/secrets/{name}:/run/secrets/{name}:ro" for name in self._build_secrets),
            f"--volume={_HOST_MODULES.mount}:{_HOST_MODULES.mount}:ro",
        ]
        mounts = [_mount("dockerfile", builder.DOCKERFILE), _HOST_MODULES.volume_mount(), *shown]
        return self._buildah(pods.BUILD_CONTAINER, _BUILD, arguments, builder.PULL_AUTH, mounts)

    @property
    def _build_secrets(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self._recipe.build.secrets)) if self._recipe.build else []

    def _sign(self) -> Json:
        container = self._own(pods.SIGN_CONTAINER, "sign", {"files": self._recipe.files}, _SIGNER)
        return container | {
            "volumeMounts": [WORK_MOUNT, _mount("key", builder.KEY), _mount("cert", builder.CERTIFICATE)]
        }

    def _push(self) -> Json:
        recipe = self._recipe
        marks = [
            f"--label={builder.INPUTS}={recipe.inputs}",
            f"--label={builder.REBUILD}={self._rebuild}",
        ]
        arguments = [*marks, *_registry_options(recipe.tls), "driver", f"docker://{recipe.image}"]
        return self._buildah(pods.PUSH_CONTAINER, _PUSH, arguments, builder.PUSH_AUTH)

    def _volumes(self) -> list[Json]:
        build, sign = (self._recipe.build, self._recipe.sign) if self._builds else (None, None)
        volumes = [
            {"name": "work", "emptyDir": {}},
            {"name": "ca", "configMap": {"name": AUTHORITIES, "optional": True}},
        ]
        volumes += (_secret(path[1:], name) for path, name in self._credentials.items())
        volumes += ({"name": path[1:], "emptyDir": {"medium": "Memory"}} for path in self._auth_folders)
        if build:
            dockerfile = {"name": build.dockerfile_config_map.name, "optional": True}
            volumes += [{"name": "dockerfile", "configMap": dockerfile}, _HOST_MODULES.volume()]
            volumes += (_secret(f"secret-{n}", name) for n, name in enumerate(self._build_secrets))
        if sign:
            volumes += [_secret("key", sign.key_secret.name), _secret("cert", sign.cert_secret.name)]
        return volumes
