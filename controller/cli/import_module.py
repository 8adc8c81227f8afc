"""The import command."""

from typing import BinaryIO

import click

from api import Json, kinds, labels
from controller.cli import options
from controller.cli.files import BadInput, checked, read_objects, to_yaml
from controller.loaders.kmm.importing import kernel_module_of
from controller.loaders.kmm.module import container_of
from controller.objects.manifests import manifest

_CARRIED = ("selector", "tolerations", "imageRepoSecret", "moduleLoader")


def _convert(module: Json) -> tuple[Json, list[str]]:
    source, name = module["spec"], module["metadata"]["name"]
    kernel_module, dropped = kernel_module_of(container_of(module))
    dropped += [f"spec.{field}" for field, value in source.items() if value and field not in _CARRIED]
    notes = [f"not carried: {path}" for path in dropped]
    if account := source["moduleLoader"].get("serviceAccountName"):
        kernel_module["serviceAccountName"] = account
    if "moduleName" not in kernel_module:
        raise ValueError("spec.moduleLoader.container.modprobe.moduleName is needed; rawArgs cannot be carried")
    if kernel_module["moduleName"] not in kernel_module.get("inTreeModulesToRemove", ()):
        notes.append(f"a policy always unloads an in-tree {kernel_module['moduleName']} first")
    if labels.POLICY in (module["metadata"].get("labels") or {}):
        notes.append("a policy made this Module; do not apply its selector, tolerations or version to that policy")
    policy_name = name.removesuffix("-gpu")
    if "$MOD_NAME" in str(kernel_module).replace("{", ""):
        notes.append(f"MOD_NAME becomes {policy_name}-gpu, and MOD_NAMESPACE the operator's namespace")
    if (
        account
        or source.get("imageRepoSecret")
        or any("build" in m or "sign" in m for m in kernel_module["kernelMappings"])
    ):
        notes.append("the Secrets, ConfigMaps and ServiceAccount that it names must be in the operator's namespace")
    if name == policy_name:
        notes.append("the policy makes a Module of its own, so delete this one first, which unloads its driver")
    spec = {
        "nodeSelector": source.get("selector"),
        "tolerations": source.get("tolerations"),
        "pullSecret": source.get("imageRepoSecret"),
    }
    spec = {key: value for key, value in spec.items() if value} | {"kernelModule": kernel_module}
    return manifest(kinds.POLICY, policy_name, spec=spec), notes


@click.command("import")
@options.file
@options.output
def import_module(file: BinaryIO, output: str | None) -> int:
    """Turn a KMM Module into a ClusterPolicy.

    Whatever cannot be carried is named on standard error, and the exit status is then 1.
    """
    policies, notes = [], []
    for module in read_objects(file, kinds.MODULE):
        name = module["metadata"]["name"]
        try:
            if not container_of(module):
                raise ValueError("it has no spec.moduleLoader, so there is no driver to import")
            policy, found = _convert(module)
        except ValueError as error:
            raise BadInput(f"{file.name}: {name}: {error}") from None
        except (AttributeError, LookupError, TypeError) as error:
            raise BadInput(f"{file.name}: {name}: its spec does not have the shape of a Module's ({error})") from None
        checked(policy, f"{file.name}: as a policy")
        policies.append(policy)
        notes += [f"{name}: {note}" for note in found]
    if output == "json":
        options.print_data(
            policies[0] if len(policies) == 1 else {"apiVersion": "v1", "kind": "List", "items": policies}, output
        )
    else:
        click.echo(to_yaml(policies), nl=False)
    for note in notes:
        click.echo(note, err=True)
    return int(any("not carried" in note for note in notes))
