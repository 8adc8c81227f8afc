"""What a pod's container statuses say. Webhooks add containers, so ours are found by name and no other counts."""

from collections.abc import Collection

from api import Json
from controller.snapshot.clock import first_seen, parse_time

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_STARTING, _CRASH_LOOP = ("", "ContainerCreating", "PodInitializing"), "CrashLoopBackOff"
# SIGKILL and SIGTERM.
_BY_A_SIGNAL = (137, 143)
# On a busy node a container can run for this long before its first probe has an answer.
_FIRST_PROBE_SECONDS = 60


def last_exit(container: Json) -> Json:
    ended: Json = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated") or {}
    return ended


def _waiting_reason(container: Json) -> str:
    return str(container.get("state", {}).get("waiting", {}).get("reason", ""))


def _crash(container: Json) -> str:
    last = last_exit(container)
    if not last.get("exitCode") or container.get("ready"):
        return ""
    words = "It ran out of memory." if last.get("reason") == "OOMKilled" else last.get("message", "")[-300:]
    return f"Container {container['name']} exited with code {last['exitCode']}. {words}".strip()


def _start_error(container: Json) -> str:
    if (reason := _waiting_reason(container)) in (*_STARTING, _CRASH_LOOP):
        return ""
    # The kubelet's message on a pull changes with every try, and status must not.
    words = "" if reason in _PULL_FAILURES else container["state"]["waiting"].get("message", "")[:300]
    return f"Container {container['name']}: {words or reason}"


class Containers:
    def __init__(self, spec: Json, status: Json, names: Collection[str]) -> None:
        """A pod that has none of `names` is another project's, and all of its containers count."""
        inits, mains = status.get("initContainerStatuses", []), status.get("containerStatuses", [])
        self._images = {each["name"]: each["image"] for each in (*spec.get("initContainers", ()), *spec["containers"])}
        ours = self._images.keys() & names or self._images.keys()
        self._all = [*inits, *mains]
        self._ours = [each for each in self._all if each["name"] in ours]
        self._mains = [each for each in mains if each["name"] in ours]
        self._added_inits = [each for each in inits if each["name"] not in ours]
        self.has_additions = len(ours) < len(self._images)

    def named(self, name: str) -> Json:
        return next((each for each in self._ours if each["name"] == name), {})

    @property
    def are_ready(self) -> bool:
        return bool(self._mains) and all(each.get("ready") for each in self._mains)

    @property
    def have_succeeded(self) -> bool:
        ended = [each.get("state", {}).get("terminated", {}).get("exitCode") for each in self._mains]
        return set(ended) == {0}

    @property
    def none_has_started(self) -> bool:
        return all("waiting" in each.get("state", {}) and not last_exit(each) for each in self._all)

    @property
    def unpulled_image(self) -> str:
        unpulled = (each for each in self._ours if _waiting_reason(each) in _PULL_FAILURES)
        return next((self._images[each["name"]] for each in unpulled), "")

    @property
    def start_error(self) -> str:
        """Ours, or that of an added init container which ours must wait for."""
        if error := next(filter(None, map(_start_error, self._ours)), ""):
            return error
        if self.are_ready:
            return ""
        added = next(filter(None, (_start_error(each) or _crash(each) for each in self._added_inits)), "")
        return added and f"It waits for a container that something else added. {added}"

    def crash(self, *, but_for: str) -> str:
        return next(filter(None, (_crash(each) for each in self._ours if each["name"] != but_for)), "")

    @property
    def one_was_killed(self) -> bool:
        """For lack of memory, or as its pod was evicted."""
        ends = (last_exit(each) for each in self._ours if not each.get("ready"))
        return any(end.get("reason") == "OOMKilled" or end.get("exitCode") in _BY_A_SIGNAL for end in ends)

    @property
    def crash_looping(self) -> bool:
        return any(_waiting_reason(each) == _CRASH_LOOP for each in self._ours)

    @property
    def restarted(self) -> bool:
        return any(each.get("restartCount") and "running" in each.get("state", {}) for each in self._mains)

    @property
    def starts(self) -> list[object]:
        """Changes whenever a main container starts again."""
        return [(each.get("restartCount"), each.get("state", {}).get("running")) for each in self._mains]

    def unready_since(self, pod_uid: str, readiness_changed: str | None) -> float | None:
        """From when a main container that runs can be said to fail its probe. None if it passes, or does not run."""
        main = self._mains[0] if self._mains else {}
        if "running" not in main.get("state", {}) or main.get("ready"):
            return None
        # Both of these are by the node's clock.
        changed, started = parse_time(readiness_changed), parse_time(main["state"]["running"].get("startedAt"))
        is_unprobed = 0 < changed < started
        return first_seen(pod_uid, changed, started) + (_FIRST_PROBE_SECONDS if is_unprobed else 0)
