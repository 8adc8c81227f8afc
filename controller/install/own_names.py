"""An admission policy that keeps the operator to ClusterRoles, bindings and SCCs with names such as it gives them.

Those names begin with a policy's, and RBAC can list only whole names. The same cannot be done for the operator's
admission policies, since Kubernetes lets no admission policy judge another.
"""

from api import Json, kinds, labels
from controller.install import admission

NAME = f"{labels.OPERATOR}-own-names"
# Those whose pods have a ServiceAccount, and so an SCC.
_COMPONENTS = "module-loader|builder|operands|gpu-dp|gpu-dra|xpu-manager"
_PATTERN = f"-(({_COMPONENTS})-scc(-role|-binding)?|gpu-dra)$"


def objects() -> list[Json]:
    confined = (kinds.CLUSTER_ROLE, kinds.CLUSTER_ROLE_BINDING, kinds.SCC)
    # In any namespace, since kustomize would not rewrite one here.
    is_the_operator = f"request.userInfo.username.matches('^system:serviceaccount:[^:]+:{labels.OPERATOR}$')"
    policy = {
        "matchConditions": [{"name": "the-operator", "expression": is_the_operator}],
        "validations": [
            {
                "expression": f"(object == null ? oldObject : object).metadata.name.matches('{_PATTERN}')",
                "message": f"{labels.OPERATOR} may write only those whose names match {_PATTERN}",
                "reason": "Forbidden",
            }
        ],
    }
    return admission.denying(NAME, [admission.match(kind, "CREATE UPDATE DELETE") for kind in confined], policy)
