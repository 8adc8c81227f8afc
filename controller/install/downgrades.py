"""What makes the API server refuse an older release, whose CRD would drop fields from every policy for good.

An old chart cannot be changed, so the refusal is an admission policy that is already in the cluster. Helm and kubectl
go on to the next object after one is refused, and so it refuses each object that differs between releases. They delete
what the old release lacks only if nothing was refused, and so it survives.

Each of those objects is stamped with its release, inside a list that an apply replaces whole. A label would not do:
an apply leaves one that it does not own.
"""

from api import SERIES, Json, crd, kinds, labels
from api.kinds import Kind
from controller.install import admission
from controller.objects.manifests import rule

NAME = f"{labels.OPERATOR}-no-downgrade"
OPTION = "release"
COMMAND_STAMP = f"--{OPTION}={SERIES}"


def rule_stamp(kind: Kind) -> Json:
    """A rule that adds nothing to a role that may get every object of that kind."""
    return rule(kind.group, kind.plural, "get", resourceNames=[crd.STAMP])


def _series(obj: str) -> str:
    """CEL for the object's stamp, as a list of its numbers. It is [0, 0] if there is none."""
    lists = (
        f"{obj}.?spec.?versions.orValue([]).map(v, v.?additionalPrinterColumns.orValue([])"
        ".map(c, c.?description.orValue('')))",
        f"{obj}.?rules.orValue([]).map(r, r.?resourceNames.orValue([]))",
        f"{obj}.?spec.?template.?spec.?containers.orValue([]).map(c, c.?command.orValue([]))",
    )
    words = f"({' + '.join(lists)}).map(each, each.join(' ')).join(' ')"
    stamp = f"{words}.find('({labels.OPERATOR}[.]v|--{OPTION}=)[0-9]+[.][0-9]+')"
    return f"({stamp} + ' 0.0').find('[0-9]+[.][0-9]+').split('.').map(number, int(number))"


def _is_at_least(other: str) -> str:
    new, old = "variables.new", f"variables.{other}"
    return f"({new}[0] > {old}[0] || ({new}[0] == {old}[0] && {new}[1] >= {old}[1]))"


def objects() -> list[Json]:
    """It compares with the CRD that is installed, so it is the same in every release, and idle once the CRD is gone."""
    stamped = (kinds.CLUSTER_ROLE, kinds.ROLE, kinds.DEPLOYMENT)
    is_ours = f"object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == '{labels.OPERATOR}'"
    advice = (
        ", which is installed, and going back would drop fields from every ClusterPolicy. Install that release or a "
        "later one. To go back all the same, uninstall first and delete the CRD: see Going back, in docs/uninstall.md."
    )
    series = {"new": "dyn(object)", "old": "dyn(oldObject)", "installed": "dyn(params)"}
    policy = {
        "paramKind": {"apiVersion": kinds.CRD.api_version, "kind": kinds.CRD.name},
        "matchConditions": [{"name": "ours", "expression": f"request.name == '{crd.NAME}' || {is_ours}"}],
        "variables": [{"name": name, "expression": _series(obj)} for name, obj in series.items()],
        "validations": [
            {
                # An object that an upgrade has not reached yet can still be edited.
                "expression": f"{_is_at_least('installed')} || (oldObject != null && {_is_at_least('old')})",
                "messageExpression": f"'This is from a release before {labels.OPERATOR} ' + "
                f"variables.installed.map(number, string(number)).join('.') + '{advice}'",
                # On the default, Invalid, `kubectl apply --force` deletes the CRD, and with it every policy.
                "reason": "Forbidden",
            }
        ],
    }
    matches = [
        admission.match(kinds.CRD, "UPDATE", resourceNames=[crd.NAME]),
        *(admission.match(kind, "CREATE UPDATE", resourceNames=[labels.OPERATOR]) for kind in stamped),
    ]
    return admission.denying(NAME, matches, policy, paramRef={"name": crd.NAME, "parameterNotFoundAction": "Allow"})
