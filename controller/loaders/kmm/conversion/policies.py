"""One policy for each Module."""

import re
from collections import Counter
from collections.abc import Sequence

from pydantic import ValidationError

from api import Json, kinds, labels
from api.v1alpha1.common import DNS_LABEL_PATTERN
from api.v1alpha1.spec import Spec, describe_errors
from controller.loaders.kmm.conversion.advice import advise
from controller.loaders.kmm.conversion.chains import Placement, place
from controller.loaders.kmm.conversion.driver import driver_of
from controller.loaders.kmm.conversion.plugins import operands_of
from controller.loaders.kmm.conversion.source import Refusal, Source
from controller.loaders.kmm.module import present
from controller.objects.manifests import manifest

_CARRIED = ("selector", "tolerations", "imageRepoSecret", "moduleLoader", "devicePlugin", "dra")


def _name_policies(modules: list[Json], namespace: str) -> list[Source]:
    """Gives each Module's policy a name that is unique, since policies have no namespace.

    A policy's Module is <policy>-gpu, so a Module of such a name keeps it.
    """
    short_names = [module["metadata"]["name"].removesuffix("-gpu") for module in modules]
    uses, sources = Counter(short_names), dict[str, Source]()
    for module, name in zip(modules, short_names, strict=True):
        source = Source(module, labels.Names(name, namespace))
        if source.namespace and not re.fullmatch(DNS_LABEL_PATTERN, str(source.namespace)):
            raise source.refusal(f"metadata.namespace: {source.namespace!a:.80} is not a namespace name")
        if uses[name] > 1:
            source.names = labels.Names(f"{source.namespace}-{source.name}".removeprefix("-"), namespace)
            source.say(f"its policy is named {source.names.policy}, since another Module would give {name} too")
        if sources.setdefault(source.names.policy, source) is not source:
            raise source.refusal(f"two Modules would give the policy {source.names.policy}")
    return list(sources.values())


def _policy(source: Source, placement: Placement, resources: Sequence[str]) -> Json:
    if not source.container and not source.has_plugin:
        raise source.refusal("it has no spec.moduleLoader, devicePlugin or dra, so there is nothing to import")
    spec = present(
        nodeSelector=placement.selector,
        tolerations=source.spec.get("tolerations"),
        pullSecret=source.spec.get("imageRepoSecret"),
        dependsOn=placement.depends_on,
        kernelModule=source.container and driver_of(source),
        operands=operands_of(source, resources),
    )
    source.lose_all_but(_CARRIED, source.spec, "spec")
    try:
        advise(source, Spec.model_validate(spec))
    except ValidationError as error:
        raise source.refusal(f"as a policy: {'; '.join(describe_errors(error)[:10])}") from None
    return manifest(kinds.POLICY, source.names.policy, spec=spec)


def convert(modules: list[Json], namespace: str, resources: Sequence[str]) -> dict[Source, Json]:
    """The policy for each Module. Raises Refusal if one cannot be made.

    `namespace` is the operator's, and `resources` are those of the one device plugin.
    """
    sources = _name_policies(modules, namespace)
    placed, policies = place(sources), {}
    plugins = sum(bool(source.spec.get("devicePlugin")) for source in sources)
    if resources and plugins != 1:
        raise Refusal(f"--resource needs exactly one Module with a devicePlugin, and there are {plugins}")
    for source in sources:
        with source.reading():
            policies[source] = _policy(source, placed[source], resources)
    return policies
