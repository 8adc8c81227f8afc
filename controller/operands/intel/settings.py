"""The part of a spec that decides what Intel's operands run. An edit to anything else restarts none of them."""

import yaml

from api import Json, kinds
from controller.drivers.revision import OperandSettings
from controller.objects.context import PlanContext, memoized
from controller.operands.intel import images
from controller.snapshot.problem import Problem
from controller.stored.digests import content_hash

CONFIG_KEY = "config.yaml"


def read_override(context: PlanContext, name: str) -> str | None:
    """The collector's configuration from the admin's ConfigMap. None if that is unusable."""
    text = (context.snapshot.get(kinds.CONFIG_MAP, name) or {}).get("data", {}).get(CONFIG_KEY, "")
    try:
        return str(text) if isinstance(yaml.load(text, yaml.CSafeLoader), dict) else None
    except yaml.YAMLError:
        return None


def settings_of(context: PlanContext) -> tuple[OperandSettings, Problem | None]:
    """If XPU Manager's configuration is unusable: the settings without XPU Manager, and why."""
    spec = context.policy.spec
    override = spec.xpu.config_map_override if spec.resource_monitoring else ""
    return _settings(context, override, read_override(context, override) if override else None)


@memoized
def _settings(context: PlanContext, override: str, config: str | None) -> tuple[OperandSettings, Problem | None]:
    """`override` names the admin's ConfigMap for XPU Manager, if any, and `config` is what that holds."""
    spec, outside, unusable = context.policy.spec, "", None

    def part(fields: Json, image_field: str, variable: str) -> Json:
        """With its image and verbosity as they come out, so that a new default image is a change like any other."""
        image = images.image(context, variable, fields.get(image_field, ""))
        return fields | {image_field: image, "logLevel": max(spec.log_level, fields.get("logLevel", 0), 0)}

    fields: Json = {"resourceRegistration": spec.resource_registration}
    if spec.pull_secret:
        fields["pullSecret"] = spec.pull_secret.dump()
    if spec.resource_registration == "dp":
        used = {name: value for name, value in spec.dp.dump().items() if name != "levelzero"}
        fields["dp"] = part(used, "plugin", images.DEVICE_PLUGIN)
    else:
        fields["dra"] = part(spec.dra.dump(), "image", images.DRA)
        if spec.moved_kubelet_root:
            fields["kubeletRootDir"] = spec.moved_kubelet_root
    if spec.health and spec.resource_monitoring:
        fields["health"] = spec.health.dump()
    if override:
        outside = content_hash(config)
        if config is None:
            cause = f"ConfigMap {override} is missing, or its key {CONFIG_KEY} is not a YAML mapping."
            unusable = Problem("BadConfigMapOverride", f"xpu.configMapOverride: {cause}")
    if spec.resource_monitoring and not unusable:
        fields |= {"resourceMonitoring": True, "xpu": part(spec.xpu.dump(), "image", images.XPU_MANAGER)}
    return OperandSettings(fields, outside), unusable
