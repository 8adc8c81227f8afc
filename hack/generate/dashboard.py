"""The Grafana dashboard."""

from api import Json

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}


def _latency(histogram: str, by: str = "") -> str:
    return f"histogram_quantile(0.99, sum by (le{by}) (rate(kmod_operator_{histogram}_bucket[5m])))"


def _age(event: str) -> str:
    return f"time() - min by (policy) (kmod_operator_{event}_timestamp_seconds)"


_PANELS = (
    ("Nodes by state", "max by (policy, state) (kmod_operator_nodes)", "{{policy}} {{state}}", "short"),
    (
        "Rollout progress",
        "sum by (policy) (kmod_operator_nodes_updated) / sum by (policy) (kmod_operator_nodes)",
        "{{policy}}",
        "percentunit",
    ),
    ("Nodes by phase", "max by (policy, phase) (kmod_operator_node_phases) > 0", "{{policy}} {{phase}}", "short"),
    ("Longest present time out of service", _age("out_of_service_started"), "{{policy}}", "s"),
    (
        "Time out of service for a change, 90th percentile",
        "histogram_quantile(0.9, sum by (le, policy) (rate(kmod_operator_out_of_service_seconds_bucket[1h])))",
        "{{policy}}",
        "s",
    ),
    ("Nodes waiting for an operand", "max by (policy) (kmod_operator_nodes_awaiting_operands)", "{{policy}}", "short"),
    ("Longest wait for an operand", _age("operand_wait_started"), "{{policy}}", "s"),
    ("Longest present drain", _age("drain_started"), "{{policy}}", "s"),
    ("Node problems", "max by (policy, reason) (kmod_operator_node_problems)", "{{policy}} {{reason}}", "short"),
    ("Conditions", "max by (policy, type) (kmod_operator_condition)", "{{policy}} {{type}}", "short"),
    ("Loader", "max by (policy, loader) (kmod_operator_loader)", "{{policy}} {{loader}}", "short"),
    ("Rollbacks", "sum by (policy) (increase(kmod_operator_rollbacks_total[1h]))", "{{policy}}", "short"),
    ("Halted rollouts", "max by (policy) (kmod_operator_rollout_halted)", "{{policy}}", "short"),
    ("Unsafe writes refused", "sum(increase(kmod_operator_guard_refusals_total[1h]))", "refused", "short"),
    ("Passes", "sum by (result) (rate(kmod_operator_reconciles_total[5m]))", "{{result}}", "ops"),
    ("Pass duration, 99th percentile", _latency("reconcile_seconds"), "p99", "s"),
    (
        "API requests",
        "sum by (method, code) (rate(kmod_operator_api_requests_total[5m]))",
        "{{method}} {{code}}",
        "reqps",
    ),
    ("API latency, 99th percentile", _latency("api_request_seconds", ", method"), "{{method}}", "s"),
)


def dashboard() -> Json:
    panels = [
        {
            "id": index + 1,
            "type": "timeseries",
            "title": title,
            "datasource": _SOURCE,
            "gridPos": {"x": index % 2 * 12, "y": index // 2 * 8, "w": 12, "h": 8},
            "fieldConfig": {"defaults": {"unit": unit, "min": 0}},
            "targets": [{"refId": "A", "expr": query, "legendFormat": legend}],
        }
        for index, (title, query, legend, unit) in enumerate(_PANELS)
    ]
    return {
        "uid": "kmod-operator",
        "title": "kmod-operator",
        "schemaVersion": 39,
        "time": {"from": "now-6h", "to": "now"},
        "templating": {"list": [{"name": "datasource", "type": "datasource", "query": "prometheus"}]},
        "panels": panels,
    }
