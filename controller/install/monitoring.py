"""The operator's own alerts and ServiceMonitor. They are made at run time, since a bundle cannot make them optional."""

from typing import NamedTuple

from api import Json, kinds
from api.kinds import Kind
from controller.install.manifests import NAME, SELECTOR
from controller.install.rbac import DISCOVERY_RULES
from controller.objects.context import PlanContext, memoized
from controller.objects.manifests import binding

# kube-prometheus's account. As shipped it may look for targets in three namespaces, of which ours is not one.
_PROMETHEUS = ("prometheus-k8s", "monitoring")


class Alert(NamedTuple):
    name: str
    expression: str
    duration: str
    severity: str
    summary: str


ALERTS = (
    Alert(
        "KmodPolicyStalled",
        'max by (policy, reason) (kmod_operator_condition{type="Stalled"}) == 1',
        "5m",
        "critical",
        "Policy {{ $labels.policy }} is stalled: {{ $labels.reason }}.",
    ),
    Alert(
        "KmodNodesNotReady",
        'max by (policy) (kmod_operator_nodes{state="not_ready"}) > 0',
        "30m",
        "warning",
        "{{ $value }} nodes of policy {{ $labels.policy }} have no driver.",
    ),
    Alert(
        "KmodDrainBlocked",
        "time() - min by (policy) (kmod_operator_drain_started_timestamp_seconds) > 1800",
        "5m",
        "warning",
        "A drain for policy {{ $labels.policy }} has lasted over 30 minutes.",
    ),
    Alert(
        "KmodNodeOutOfService",
        "time() - min by (policy) (kmod_operator_out_of_service_started_timestamp_seconds) > 3600",
        "5m",
        "warning",
        "A change for policy {{ $labels.policy }} has kept a node out of service for over an hour.",
    ),
    Alert(
        "KmodNodesFailed",
        'max by (policy) (kmod_operator_node_phases{phase="Failed"}) > 0',
        "15m",
        "warning",
        "The change for policy {{ $labels.policy }} has failed on {{ $value }} nodes.",
    ),
    Alert(
        "KmodOperandNotStarting",
        # A pod that keeps crashing is ready for moments, each of which ends its node's wait.
        "time() - min by (policy) (kmod_operator_operand_wait_started_timestamp_seconds) > 300"
        ' or max by (policy) (max_over_time(kmod_operator_node_problems{reason="OperandFailed"}[5m])) > 0',
        "10m",
        "warning",
        "An operand of policy {{ $labels.policy }} does not start on some node.",
    ),
    Alert(
        "KmodRolledBack",
        "sum by (policy) (increase(kmod_operator_rollbacks_total[1h])) > 0",
        "1m",
        "warning",
        "A rollout of policy {{ $labels.policy }} failed and went back.",
    ),
    Alert(
        "KmodRolloutHalted",
        "max by (policy) (kmod_operator_rollout_halted) == 1",
        "5m",
        "critical",
        "Policy {{ $labels.policy }} gives its new driver to no more nodes, since nodes failed or went down with it.",
    ),
    Alert(
        "KmodModuleInUse",
        # The problem is gone for a while each time that the node is tried again.
        'max by (policy) (max_over_time(kmod_operator_node_problems{reason="ModuleInUse"}[10m])) > 0',
        "15m",
        "warning",
        "{{ $value }} nodes of policy {{ $labels.policy }} keep their old driver, since something still uses it.",
    ),
    Alert(
        "KmodUpcomingKernelNotReady",
        'min by (policy) (kmod_operator_condition{type="UpcomingKernelsReady",reason!~"BuildPending|Checking"}) == 0',
        "15m",
        "warning",
        "Policy {{ $labels.policy }} has no working driver for one of its upcomingKernels. Do not boot that kernel.",
    ),
    Alert(
        "KmodGuardRefused",
        # increase() misses a refusal that came before the first scrape of a new pod.
        "max(increase(kmod_operator_guard_refusals_total[1h]) > 0"
        " or (kmod_operator_guard_refusals_total > 0 unless kmod_operator_guard_refusals_total offset 1h))",
        "1m",
        "warning",
        "The operator planned an unsafe write, and its own safety check refused it. Please report this as a bug.",
    ),
    Alert(
        "KmodReconcileErrors",
        'sum(rate(kmod_operator_reconciles_total{result="error"}[10m]))'
        " / sum(rate(kmod_operator_reconciles_total[10m])) > 0.5",
        "15m",
        "warning",
        "Most of the operator's passes fail.",
    ),
    Alert("KmodNoLeader", "absent(kmod_operator_leader == 1)", "5m", "critical", "No replica of the operator leads."),
)


def rule_groups() -> Json:
    rules = [
        {
            "alert": alert.name,
            "expr": alert.expression,
            "for": alert.duration,
            "labels": {"severity": alert.severity},
            "annotations": {"summary": alert.summary, "runbook": f"docs/monitoring.md#{alert.name.lower()}"},
        }
        for alert in ALERTS
    ]
    return {"groups": [{"name": NAME, "rules": rules}]}


def specs() -> dict[Kind, Json]:
    scrape = {"selector": {"matchLabels": SELECTOR}, "endpoints": [{"port": "metrics"}]}
    return {kinds.SERVICE_MONITOR: scrape, kinds.PROMETHEUS_RULE: rule_groups()}


@memoized
def objects(context: PlanContext) -> list[Json]:
    served, installed = context.snapshot.served, context.snapshot.settings.installed_monitoring
    made = [
        context.make(kind, NAME, shared=True, spec=spec)
        for kind, spec in specs().items()
        if served.get(kind) and kind.name not in installed
    ]
    # First, or the alert for a missing leader would fire for want of a target.
    return [*_discovery_rights(context), *made] if served.get(kinds.SERVICE_MONITOR) else made


def _discovery_rights(context: PlanContext) -> list[Json]:
    name = f"{NAME}-prometheus"
    return [
        context.make(kinds.ROLE, name, shared=True, rules=DISCOVERY_RULES),
        context.make(kinds.ROLE_BINDING, name, shared=True, **binding(kinds.ROLE, name, *_PROMETHEUS)),
    ]
