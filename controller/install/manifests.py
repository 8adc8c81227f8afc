"""The objects that install the operator."""

from api import VERSION, Json, crd, kinds, labels
from controller.install import downgrades, own_names, rbac
from controller.install.settings import AGENT_IMAGE_VARIABLE, MIRROR_VARIABLE, PINNED_IMAGES
from controller.objects.manifests import LOCKED_DOWN, binding, field_env, manifest
from controller.snapshot.mirror import mirrored

NAME = labels.OPERATOR
DEFAULT_NAMESPACE = NAME
# No image is published, so this one must be replaced.
PLACEHOLDER_IMAGE = f"registry.example.com/{NAME}:{VERSION}"
SELECTOR = {"app.kubernetes.io/name": NAME}
METRICS_SERVICE = f"{NAME}-metrics"
NAMESPACE_LABELS = {
    "pod-security.kubernetes.io/enforce": "privileged",
    "resource.kubernetes.io/admin-access": "true",
    # Otherwise OpenShift rewrites the first of these.
    "security.openshift.io/scc.podSecurityLabelSync": "false",
}


def _probe(path: str) -> Json:
    return {
        "httpGet": {"path": path, "port": "probes"},
        "periodSeconds": 10,
        "timeoutSeconds": 5,
        "failureThreshold": 6,
    }


def deployment_spec(image: str, mirror: str = "") -> Json:
    related = {name: mirrored(each, mirror) for name, each in {AGENT_IMAGE_VARIABLE: image, **PINNED_IMAGES}.items()}
    variables = related | ({MIRROR_VARIABLE: mirror} if mirror else {})
    container = {
        "name": "manager",
        "image": related[AGENT_IMAGE_VARIABLE],
        "command": [NAME, "run", "--leader-elect", downgrades.COMMAND_STAMP],
        "env": [
            field_env("KMOD_NAMESPACE", "metadata.namespace"),
            *({"name": name, "value": value} for name, value in variables.items()),
        ],
        "ports": [{"name": "metrics", "containerPort": 8080}, {"name": "probes", "containerPort": 8081}],
        "livenessProbe": _probe("/healthz") | {"initialDelaySeconds": 30},
        "readinessProbe": _probe("/readyz"),
        # docs/performance.md says where these come from.
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "384Mi"}},
        "securityContext": LOCKED_DOWN,
    }
    apart = {"labelSelector": {"matchLabels": SELECTOR}, "topologyKey": "kubernetes.io/hostname"}
    pod = {
        "serviceAccountName": NAME,
        "nodeSelector": {"kubernetes.io/os": "linux"},
        # It must be able to run on a node that only it can untaint.
        "tolerations": [{"key": key, "operator": "Exists"} for key in (labels.UPGRADING_TAINT, *labels.STARTUP_TAINTS)],
        "affinity": {
            "podAntiAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]
            }
        },
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
    }
    return {
        "replicas": 2,
        "selector": {"matchLabels": SELECTOR},
        "template": {"metadata": {"labels": SELECTOR}, "spec": pod},
    }


def _labelled(obj: Json, found: dict[str, str] = SELECTOR) -> Json:
    obj["metadata"]["labels"] = found
    return obj


def namespace_object(namespace: str) -> Json:
    return _labelled(manifest(kinds.NAMESPACE, namespace), NAMESPACE_LABELS)


def namespaced_extras(namespace: str = "") -> list[Json]:
    """With no namespace, the binding's subject is in the binding's own."""
    ports = [{"name": "metrics", "port": 8080, "targetPort": "metrics"}]
    objects = [
        manifest(kinds.ROLE, NAME, namespace, rules=rbac.NAMESPACE_RULES),
        manifest(kinds.ROLE_BINDING, NAME, namespace, **binding(kinds.ROLE, NAME, NAME, namespace)),
        manifest(kinds.SERVICE, METRICS_SERVICE, namespace, spec={"selector": SELECTOR, "ports": ports}),
    ]
    return [_labelled(obj) for obj in objects]


def lasting_objects() -> list[Json]:
    """What must stay for as long as there is a policy."""
    return [crd.definition(), *map(_labelled, downgrades.objects())]


def operator_objects(namespace: str, image: str, mirror: str = "") -> list[Json]:
    return [
        _labelled(manifest(kinds.SERVICE_ACCOUNT, NAME, namespace)),
        _labelled(manifest(kinds.CLUSTER_ROLE, NAME, rules=rbac.CLUSTER_RULES)),
        _labelled(manifest(kinds.CLUSTER_ROLE_BINDING, NAME, **binding(kinds.CLUSTER_ROLE, NAME, NAME, namespace))),
        *map(_labelled, own_names.objects()),
        *namespaced_extras(namespace),
        _labelled(manifest(kinds.DEPLOYMENT, NAME, namespace, spec=deployment_spec(image, mirror))),
    ]


def everything(namespace: str, image: str, mirror: str = "") -> list[Json]:
    return [namespace_object(namespace), *lasting_objects(), *operator_objects(namespace, image, mirror)]
