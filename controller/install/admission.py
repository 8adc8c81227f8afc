"""An admission policy that denies, with its binding."""

from api import Json, kinds
from api.kinds import Kind
from controller.objects.manifests import manifest


def match(kind: Kind, operations: str, **fields: object) -> Json:
    scope = {"apiGroups": [kind.group], "apiVersions": ["*"], "resources": [kind.plural], "scope": "*"}
    return scope | {"operations": operations.split(), **fields}


def denying(name: str, matches: list[Json], policy: Json, **binding: object) -> list[Json]:
    """The server's defaults are written out. An apply that lacked them would conflict with another tool's."""
    constraints = {"matchPolicy": "Equivalent", "namespaceSelector": {}, "objectSelector": {}, "resourceRules": matches}
    bound = {"policyName": name, "validationActions": ["Deny"], **binding}
    return [
        manifest(
            kinds.ADMISSION_POLICY, name, spec={"failurePolicy": "Fail", "matchConstraints": constraints} | policy
        ),
        manifest(kinds.ADMISSION_BINDING, name, spec=bound),
    ]
