"""XPU Manager's OpenTelemetry collector configuration."""

import orjson

from api import Json
from api.v1alpha1.operands import Health
from api.v1alpha1.spec import Spec
from controller.operands.intel.gpus import XPUMD_SOCKETS

PORT = 8080


def _matching(**values: list[str]) -> list[Json]:
    return [{"key": key.replace("_", ".", 1), "values": value} for key, value in values.items()]


def _temperature_rule(sensor: str, limit: int) -> Json:
    return {
        "name": f"{sensor} temperature",
        "source_metric": "hw.temperature",
        "parent_metric": "hw.gpu.info",
        "parent_ref_attribute": "hw.id",
        "parent_filters": _matching(pci_vendor_id=["8086"]),
        "component_filters": _matching(hw_sensor_location=[sensor]),
        "copy_attributes": ["hw.id", "hw.name", "pci.bdf", "hw.sensor_location", "com.intel.subdevice_id"],
        "add_attributes": {"hw.type": "temperature"},
        "states": [{"state_name": "ok"}, {"state_name": "critical", "conditions": [{"value": float(limit)}]}],
    }


def _severities(*same: str, **renamed: str) -> Json:
    mapped = {state: state for state in ("unknown", "ok", "critical", *same)} | renamed | {"*": "warning"}
    return {state: {"severity": severity} for state, severity in mapped.items()}


_HEALTH_DOMAINS = [
    {
        "health_domain": "memory",
        "filters": _matching(hw_type=["memory"]),
        "state_mapping": _severities(degraded="warning", replace="critical"),
    },
    # Whether ECC is on says nothing of health.
    {
        "health_domain": "gpu",
        "filters": _matching(
            hw_type=["gpu"], hw_state=["ecc_disabled", "ecc_enabled", "ecc_available", "ecc_unavailable"]
        ),
        "state_mapping": {},
    },
    {"health_domain": "{{ .hw_type }}", "state_mapping": _severities("warning", "failed")},
]


def configuration(spec: Spec) -> str:
    """JSON, which is also YAML."""
    health = spec.health or Health()
    interval = health.check_interval_seconds
    level = ("error", "warn", "info", "debug")[min(spec.xpu.log_level, 3)]
    # The receiver refuses to sample less than twice in each collection.
    receiver = {"collection_interval": f"{interval}s", "sampling_interval": "1s" if interval > 1 else "500ms"}
    rules = [
        _temperature_rule("gpu", health.core_temperature_threshold),
        _temperature_rule("memory", health.memory_temperature_threshold),
    ]
    config = {
        "receivers": {"intelxpu": receiver | {"initial_delay": "1s"}},
        "processors": {"intelxpustatus": {"rules": rules}},
        "exporters": {
            "intelxpuinfo": {
                "endpoint": f"{XPUMD_SOCKETS.path}/intelxpuinfo.sock",
                "hw_status_mappings": _HEALTH_DOMAINS,
            },
            "prometheus": {"endpoint": f"0.0.0.0:{PORT}"},
        },
        "service": {
            "telemetry": {"logs": {"level": level}},
            "pipelines": {
                "metrics": {
                    "receivers": ["intelxpu"],
                    "processors": ["intelxpustatus"],
                    "exporters": ["intelxpuinfo", "prometheus"],
                },
                "logs": {"receivers": ["intelxpu"], "exporters": ["intelxpuinfo"]},
            },
        },
    }
    return orjson.dumps(config, option=orjson.OPT_INDENT_2).decode()
