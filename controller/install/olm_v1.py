"""What installs the bundle through OLM v1, which before operator-controller 1.11 acts as an account that we supply."""

from api import Json, crd, kinds
from controller.install import manifests, rbac
from controller.install.bundle import CHANNEL
from controller.install.manifests import DEFAULT_NAMESPACE, NAME
from controller.objects.manifests import binding, manifest, rule

INSTALLER = f"{NAME}-installer"
_GROUP = "olm.operatorframework.io"
_CHANGE = "get update patch delete"
_NAMESPACED = (kinds.DEPLOYMENT, kinds.SERVICE, kinds.SERVICE_ACCOUNT, kinds.ROLE, kinds.ROLE_BINDING)


def installer() -> list[Json]:
    """It writes the bundle's objects, and must hold every right that it grants."""
    cluster_rules = [
        rule(_GROUP, "clusterextensions/finalizers", "update", resourceNames=[NAME]),
        rule(kinds.CRD.group, kinds.CRD.plural, "create"),
        rule(kinds.CRD.group, kinds.CRD.plural, _CHANGE, resourceNames=[crd.NAME]),
        # OLM makes up their names.
        rule(kinds.CLUSTER_ROLE.group, "clusterroles clusterrolebindings", f"create {_CHANGE}"),
        *(rule(kind.group, kind.plural, "list watch") for kind in _NAMESPACED),
        *rbac.CLUSTER_RULES,
    ]
    rules = [*(rule(kind.group, kind.plural, f"create {_CHANGE}") for kind in _NAMESPACED), *rbac.NAMESPACE_RULES]
    name, namespace = INSTALLER, DEFAULT_NAMESPACE
    return [
        manifest(kinds.SERVICE_ACCOUNT, name, namespace),
        manifest(kinds.CLUSTER_ROLE, name, rules=cluster_rules),
        manifest(kinds.CLUSTER_ROLE_BINDING, name, **binding(kinds.CLUSTER_ROLE, name, name, namespace)),
        manifest(kinds.ROLE, name, namespace, rules=rules),
        manifest(kinds.ROLE_BINDING, name, namespace, **binding(kinds.ROLE, name, name, namespace)),
    ]


def extension(catalog_image: str, *, checked: bool = True) -> list[Json]:
    """OLM's check of the CRD refuses a CEL rule on a field that had none such, and so the upgrade from before 0.3."""
    head = {"apiVersion": f"{_GROUP}/v1", "metadata": {"name": NAME}}
    source = {"sourceType": "Catalog", "catalog": {"packageName": NAME, "channels": [CHANNEL]}}
    spec = {"namespace": DEFAULT_NAMESPACE, "serviceAccount": {"name": INSTALLER}, "source": source}
    unchecked = {} if checked else {"install": {"preflight": {"crdUpgradeSafety": {"enforcement": "None"}}}}
    return [
        manifests.namespace_object(DEFAULT_NAMESPACE),
        *installer(),
        {**head, "kind": "ClusterCatalog", "spec": {"source": {"type": "Image", "image": {"ref": catalog_image}}}},
        {**head, "kind": "ClusterExtension", "spec": spec | unchecked},
    ]
