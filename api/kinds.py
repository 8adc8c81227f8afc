"""The Kubernetes kinds that the operator reads or writes."""

from typing import NamedTuple


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str
    namespaced: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str = "", name: str = "") -> str:
        scope = f"/namespaces/{namespace}" if namespace and self.namespaced else ""
        return f"/{'apis' if self.group else 'api'}/{self.api_version}{scope}/{self.plural}{name and '/' + name}"


POLICY = Kind("intel.com/v1alpha1", "ClusterPolicy", "clusterpolicies", False)

NODE = Kind("v1", "Node", "nodes", False)
NAMESPACE = Kind("v1", "Namespace", "namespaces", False)
POD = Kind("v1", "Pod", "pods")
EVENT = Kind("v1", "Event", "events")
SERVICE = Kind("v1", "Service", "services")
SERVICE_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
REVISION = Kind("apps/v1", "ControllerRevision", "controllerrevisions")
JOB = Kind("batch/v1", "Job", "jobs")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
PRIORITY_CLASS = Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", False)
CRD = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", False)

_RBAC = "rbac.authorization.k8s.io/v1"
ROLE = Kind(_RBAC, "Role", "roles")
ROLE_BINDING = Kind(_RBAC, "RoleBinding", "rolebindings")
CLUSTER_ROLE = Kind(_RBAC, "ClusterRole", "clusterroles", False)
CLUSTER_ROLE_BINDING = Kind(_RBAC, "ClusterRoleBinding", "clusterrolebindings", False)

_ADMISSION = "admissionregistration.k8s.io/v1"
ADMISSION_POLICY = Kind(_ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies", False)
ADMISSION_BINDING = Kind(_ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", False)

_DRA = "resource.k8s.io/v1"
DEVICE_CLASS = Kind(_DRA, "DeviceClass", "deviceclasses", False)
RESOURCE_SLICE = Kind(_DRA, "ResourceSlice", "resourceslices", False)
CLAIM = Kind(_DRA, "ResourceClaim", "resourceclaims")
CLAIM_TEMPLATE = Kind(_DRA, "ResourceClaimTemplate", "resourceclaimtemplates")

_KMM = "kmm.sigs.x-k8s.io/v1beta1"
MODULE = Kind(_KMM, "Module", "modules")
MODULE_IMAGES = Kind(_KMM, "ModuleImagesConfig", "moduleimagesconfigs")
NODE_MODULES = Kind(_KMM, "NodeModulesConfig", "nodemodulesconfigs", False)

_KUEUE = "kueue.x-k8s.io/v1beta2"
FLAVOR = Kind(_KUEUE, "ResourceFlavor", "resourceflavors", False)
CLUSTER_QUEUE = Kind(_KUEUE, "ClusterQueue", "clusterqueues", False)
LOCAL_QUEUE = Kind(_KUEUE, "LocalQueue", "localqueues")

NFD_RULE = Kind("nfd.k8s-sigs.io/v1alpha1", "NodeFeatureRule", "nodefeaturerules", False)
SERVICE_MONITOR = Kind("monitoring.coreos.com/v1", "ServiceMonitor", "servicemonitors")
PROMETHEUS_RULE = Kind("monitoring.coreos.com/v1", "PrometheusRule", "prometheusrules")
SCC = Kind("security.openshift.io/v1", "SecurityContextConstraints", "securitycontextconstraints", False)
IMAGE_STREAM = Kind("image.openshift.io/v1", "ImageStream", "imagestreams")
KUBEVIRT = Kind("kubevirt.io/v1", "KubeVirt", "kubevirts")
HYPERCONVERGED = Kind("hco.kubevirt.io/v1", "HyperConverged", "hyperconvergeds")
HYPERCONVERGED_BETA = Kind("hco.kubevirt.io/v1beta1", "HyperConverged", "hyperconvergeds")

BY_NAME = {(kind.api_version, kind.name): kind for kind in list(globals().values()) if isinstance(kind, Kind)}

# The kinds of a policy's children, which the operator applies, repairs and prunes.
CHILDREN = (
    *(SERVICE_ACCOUNT, CONFIG_MAP, SERVICE, DAEMON_SET, JOB, REVISION, PRIORITY_CLASS),
    *(ROLE, ROLE_BINDING, CLUSTER_ROLE, CLUSTER_ROLE_BINDING),
    *(ADMISSION_POLICY, ADMISSION_BINDING, DEVICE_CLASS, CLAIM_TEMPLATE, MODULE, NFD_RULE),
    *(SERVICE_MONITOR, PROMETHEUS_RULE, FLAVOR, CLUSTER_QUEUE, LOCAL_QUEUE, SCC),
)
# Cluster-scoped upstream, and namespaced on OpenShift.
EITHER_SCOPE = (NFD_RULE,)
KMM = (MODULE, NODE_MODULES, MODULE_IMAGES)
