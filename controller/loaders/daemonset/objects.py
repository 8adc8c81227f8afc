"""The DaemonSet of one driver."""

from api import Json
from controller.drivers.resolve import Driver
from controller.loaders.agent import driver_pod
from controller.objects.context import PlanContext
from controller.snapshot import pod as pods
from controller.stored.digests import content_hash

PROBE_SECONDS = 5


def daemon_set_name(context: PlanContext, digest: str) -> str:
    return context.names.child(f"driver-{digest}")


def daemon_set(context: PlanContext, driver: Driver) -> Json:
    """OnDelete, so that nothing but a node's label ever replaces a running pod."""
    pod = driver_pod(context, "load", driver)
    pod["nodeSelector"] = {context.names.load: driver.digest}
    pod["containers"][0]["readinessProbe"] = {
        "exec": {"command": ["sha256sum", "--check", "--status", "/work/loaded.sha256"]},
        "periodSeconds": PROBE_SECONDS,
        # A probe that is only slow must not count as one that failed.
        "timeoutSeconds": 30,
        "failureThreshold": 2,
    }
    return context.daemon_set(
        daemon_set_name(context, driver.digest),
        context.pod_labels(pods.LOADER, driver.digest),
        pod,
        {"type": "OnDelete"},
        config=content_hash([pod, context.policy.retry or None]),
    )
