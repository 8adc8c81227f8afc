"""plan --check-registry: whether each kernel's image exists."""

import json
from typing import BinaryIO

from api import Json
from api.v1alpha1.kernel_module import RegistryTLS
from controller.agent.kernel import Failure
from controller.builder.registry import Access, Repository
from controller.cli.files import BadInput
from controller.drivers.resolve import find_mapping
from controller.snapshot.policy import Policy

FINE = ("Present", "ToBeBuilt")


def read_auths(file: BinaryIO | None) -> Json:
    if file is None:
        return {}
    try:
        return dict(json.loads(file.read())["auths"])
    except (ValueError, LookupError, TypeError):
        raise BadInput(f'{file.name} is not a Docker config.json with "auths"') from None


def ask_registry(policy: Policy, kernel: str, image: str, auths: Json) -> Json:
    """The fields to add to a kernel's row."""
    spec = policy.spec.kernel_module
    if spec and spec.from_host:
        return {}
    mapping = find_mapping(spec, kernel) if spec else None
    tls = (mapping and mapping.registry_tls) or (spec.tls if spec else RegistryTLS.model_validate({}))
    try:
        found = Repository(image, Access(auths, tls.insecure, not tls.insecure_skip_tls_verify)).labels()
    except Failure as failure:
        return {"registry": failure.reason, "message": str(failure)}
    if found is not None:
        return {"registry": "Present", "message": "The registry has it."}
    if mapping and (mapping.build or mapping.sign):
        return {"registry": "ToBeBuilt", "message": "The registry lacks it, so it would be built or signed."}
    return {"registry": "Absent", "message": "The registry does not have it."}
