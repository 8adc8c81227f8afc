"""What the admin must know or do before an imported policy can take its Module's place."""

from api import kinds, labels
from api.v1alpha1.spec import Spec
from controller.loaders.kmm.conversion.source import Source

# Keys by which a pod template names other objects of its namespace.
_REFERENCES = frozenset(
    (
        "serviceAccountName",
        "secret",
        "secretRef",
        "secretKeyRef",
        "imagePullSecrets",
        "configMap",
        "configMapRef",
        "configMapKeyRef",
        "persistentVolumeClaim",
    )
)
_UNKNOWN_NAMESPACE = "NAMESPACE"


def has_reference(value: object) -> bool:
    if isinstance(value, dict):
        return not _REFERENCES.isdisjoint(value) or any(map(has_reference, value.values()))
    return isinstance(value, list) and any(map(has_reference, value))


def _makes_images(spec: Spec) -> bool:
    return spec.kernel_module is not None and spec.kernel_module.makes_images


def _on_the_loader(source: Source, spec: Spec) -> None:
    if fields := " and ".join(setting.field for setting in spec.settings_beyond_kmm):
        source.say(f"KMM cannot express its {fields}, so the operator's DaemonSets load the driver")
    if spec.pull_secret and _makes_images(spec):
        source.say("only KMM pushes with its imageRepoSecret; for the operator's Jobs, add kernelModule.pushSecret")


def _on_references(source: Source, spec: Spec) -> None:
    has_account = spec.kernel_module and spec.kernel_module.service_account_name
    in_operands = any(has_reference(operand.template) for operand in spec.operands)
    names_objects = has_account or spec.pull_secret or _makes_images(spec) or in_operands
    if names_objects and source.namespace != source.names.namespace:
        source.say(
            "the Secrets, ConfigMaps and ServiceAccounts that it names must be in the operator's namespace, "
            + source.names.namespace
        )


def _on_the_version(source: Source, spec: Spec) -> None:
    version = spec.kernel_module and spec.kernel_module.version
    old = f"{labels.KMM_PREFIX}version-module.{source.namespace or _UNKNOWN_NAMESPACE}.{source.name}"
    if version and old != source.names.kmm_version:
        source.say(
            f"its version needs a differently named node label: {source.names.kmm_version}={version} in place of "
            f"{old}; a node without it gets no driver, unless you add kernelModule.upgradePolicy, "
            "with which the operator moves the nodes itself"
        )


def _on_taking_over(source: Source, spec: Spec) -> None:
    names, metadata = source.names, source.module["metadata"]
    owners = metadata.get("ownerReferences") or ()
    controller = next((f"{each['kind']} {each['name']}" for each in owners if each.get("controller")), "")
    has_our_name = (source.namespace, source.name) == (names.namespace, names.module)
    if labels.POLICY in (metadata.get("labels") or {}) or any(each["kind"] == kinds.POLICY.name for each in owners):
        source.say("a policy made this Module; do not apply its selector, tolerations or version to that policy")
        return
    if controller:
        source.say(
            f"{controller} controls this Module and would undo a takeover; "
            "first stop its operator, and remove the Module's ownerReferences"
        )
    if not spec.kernel_module:
        source.say("it has no driver to take over; delete the Module as you apply the policy, or both run the plugin")
    elif has_our_name and not source.has_plugin:
        source.say("the policy's own Module has this name, so it adopts this one; plan shows whether a node reloads")
    else:
        source.say(
            "where this Module runs, the policy reports a Conflict and leaves the node alone. To have nodes pass over "
            f"within the budget, apply the policy and run `kubectl annotate kmodpolicy {names.policy} "
            f"{labels.TAKE_OVER}={source.namespace or _UNKNOWN_NAMESPACE}/{source.name}`. "
            "Delete the Module only once they all have"
        )


def advise(source: Source, spec: Spec) -> None:
    _on_the_loader(source, spec)
    _on_references(source, spec)
    _on_the_version(source, spec)
    _on_taking_over(source, spec)
