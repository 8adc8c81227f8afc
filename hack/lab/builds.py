"""What the containers of a build Job would do.

An image with "missing" in its name is absent until it is pushed. Further words decide its build's fate:
  slow     it runs until the test pushes the image
  typo     the compiler fails, until the test pushes the image
  hungry   buildah is killed for lack of memory, until the test pushes the image
  locked   the registry refuses the credentials, and nodes are not affected
"""

import json
from collections import Counter

from api import Json, labels
from hack.lab.machine import Machine


class Builds:
    def __init__(self, pushed: set[str]) -> None:
        self._pushed = pushed
        # By image: the pods that have asked the registry, that have built, and that were told to replace it.
        self.asked, self.built, self.to_replace = Counter[str](), Counter[str](), Counter[str]()
        # The ids of the policies whose Jobs cannot pull their own images.
        self.unpullable: set[str] = set()
        self._seen: set[str] = set()

    def cannot_pull(self, pod: Json, container: Json) -> bool:
        return container["name"] == "look" and pod["metadata"].get("labels", {}).get(labels.POLICY) in self.unpullable

    def run(self, pod: Json, container: Json, machine: Machine) -> tuple[int, str] | None:
        """Its exit code and termination message, or None if it runs on."""
        request = json.loads(pod["spec"]["initContainers"][0]["command"][-1])
        # Each Job of release 0.2.0 could build.
        image, builds = request["image"], request.get("builds", True)
        is_absent = "missing" in image and image not in self._pushed
        if pod["metadata"]["uid"] not in self._seen:
            self._seen.add(pod["metadata"]["uid"])
            self.asked[image] += not builds
            self.to_replace[image] += bool(request["rebuild"])
            self.built[image] += builds
        if container["name"] == "build" and is_absent and "slow" in image:
            return None
        if container["name"] == "build" and is_absent and "hungry" in image:
            return 137, ""
        if container["name"] != "agent":
            return 0, ""
        report: Json = {"bootID": machine.boot, "kernel": machine.kernel, "reason": "Succeeded", "message": ""}
        if "locked" in image:
            report |= {"reason": "RegistryDenied", "message": "It answers 401."}
        elif is_absent and request["lacks"]:
            report |= {"reason": "BuildInputMissing", "message": request["lacks"]}
        elif is_absent and not builds:
            report |= {"reason": "BuildPending", "message": "It is to be built or signed."}
        elif is_absent and "typo" in image:
            report |= {
                "reason": "BuildFailed",
                "message": "The build fails: a.c:1: error: typo",
                "details": {"absent": True},
            }
        else:
            self._pushed.add(image)
            report["details"] = {"pushed": is_absent}
        return int(report["reason"] != "Succeeded"), json.dumps(report)
