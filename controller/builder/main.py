"""kmod-builder STEP REQUEST. A Job's containers run in turn: look, buildah's build, sign, buildah's push, report.

A Job that only looks has the first and the last. They share /work. None before the last one fails, so that the last
can say what happened.
"""

import argparse
import json
import re
from pathlib import Path

from controller.agent import compiler, report
from controller.agent.kernel import WORK, Failure, Json, read
from controller.builder import credentials, registry

DOCKERFILE, AUTHORITIES, KEY, CERTIFICATE = "/dockerfile", "/ca", "/key", "/cert"
PULL_SECRET, PUSH_SECRET = "/pull-secret", "/push-secret"
# Where the look writes those for buildah. A Dockerfile's commands can reach /work and the first, but not the second.
PULL_AUTH, PUSH_AUTH, AUTH_FILE = "/pull-auth", "/push-auth", "auth.json"
_USER_NAMESPACES = Path("/proc/sys/user/max_user_namespaces")
# An image's labels.
INPUTS, REBUILD = "kmod.intel.com/inputs", "kmod.intel.com/rebuild"
# Whether there is an image to make, and which step could not. The Job's scripts use these too.
_TODO, _FAILED = WORK / "todo", WORK / "failed"
_FAILURE, _ABSENT, _OUTDATED = WORK / "failure.json", WORK / "absent", WORK / "outdated"
_REGISTRY_ERRORS = {
    registry.UNTRUSTED: r"x509:|tls: |HTTP response to HTTPS client",
    registry.DENIED: (
        r"unauthorized|authentication required|(?<!permission )denied\b|403 Forbidden|invalid username/password"
    ),
    registry.UNREACHABLE: r"pinging container registry|dial tcp",
}


def _look(request: Json) -> None:
    to_pull = credentials.in_secret(Path(PULL_SECRET), "pullSecret")
    to_push = credentials.in_secret(Path(PUSH_SECRET), "kernelModule.pushSecret")
    authorities = sorted(Path(AUTHORITIES).glob("*.crt"))
    access = registry.Access(to_push or to_pull, request["insecure"], request["verify"], authorities, bool(to_push))
    found = registry.Repository(request["image"], access).labels()
    if found is None:
        _ABSENT.touch()
    elif INPUTS not in found:
        # Someone else pushed it, so it is never overwritten.
        return
    # Times, so that two policies that share a tag do not take turns to replace it.
    if found is None or request["rebuild"] > int(found.get(REBUILD) or 0):
        if request["lacks"]:
            raise Failure("BuildInputMissing", request["lacks"])
        _prepare_a_build(request, to_pull, to_push)
    elif found[INPUTS] != request["inputs"] and not request["lacks"]:
        _OUTDATED.touch()


def _prepare_a_build(request: Json, to_pull: Json, to_push: Json) -> None:
    if not request["builds"]:
        raise Failure("BuildPending", "It is to be built or signed.")
    if read(_USER_NAMESPACES) == "0":
        raise Failure(
            "NoUserNamespaces", "buildah needs a user namespace, and its node has user.max_user_namespaces=0."
        )
    for folder, auths in ((PULL_AUTH, to_pull), (PUSH_AUTH, to_push)):
        Path(folder, AUTH_FILE).write_text(json.dumps({"auths": credentials.for_hosts(auths, request["hosts"])}))
    _TODO.touch()


def _sign(request: Json) -> None:
    from controller.builder.signing import Signer, files_to_sign

    if not _TODO.exists() or _FAILED.exists():
        return
    # The Dockerfile's commands could have written anything under /work, so nothing there is trusted to stay inside it.
    root = Path(read(WORK / "root")).resolve()
    if not root.is_relative_to(WORK / "storage"):
        raise Failure("BuildFailed", "buildah left no image to sign.")
    key, certificate = Path(KEY, "key"), Path(CERTIFICATE, "cert")
    signer = Signer(*(path.read_bytes() if path.exists() else b"" for path in (key, certificate)))
    for path in files_to_sign(root, request["files"]):
        signer.sign_file(path)


def failure_in(log: str, step: str) -> Failure:
    """buildah's last line tells a registry's refusal from a command's, whose output could say anything."""
    last = log.rpartition("\n")[2]
    is_of_a_command = "while running runtime" in last or 'at STEP "RUN ' in last
    for reason, pattern in () if is_of_a_command else _REGISTRY_ERRORS.items():
        if re.search(pattern, last):
            return Failure(reason, f"The {step} fails: {last}")
    reason = compiler.STARVED if compiler.was_starved(log) else "BuildFailed"
    return Failure(reason, f"The {step} fails: {compiler.errors_in(log)}")


def _report(request: Json) -> tuple[str, Json]:
    if _FAILURE.exists():
        raise Failure(*json.loads(_FAILURE.read_text()))
    if _FAILED.exists():
        failure = failure_in((WORK / "log").read_text(errors="replace").strip(), read(_FAILED))
        advice = f"{request['ifDenied']} " if failure.reason == registry.DENIED and request.get("ifDenied") else ""
        raise Failure(failure.reason, f"{advice}{failure}", details={"absent": _ABSENT.exists()})
    message = f"Pushed {request['image']}." if _TODO.exists() else f"The registry has {request['image']}."
    return message, {"pushed": _TODO.exists(), "outdated": _OUTDATED.exists()}


def main() -> None:
    parser = argparse.ArgumentParser(description="One step of a build Job. The operator's pods run it; people do not.")
    parser.add_argument("step", choices=("look", "sign", "report"))
    parser.add_argument("request", type=json.loads)
    arguments = parser.parse_args()
    if arguments.step == "report":
        report.run(lambda: _report(arguments.request))
    try:
        {"look": _look, "sign": _sign}[arguments.step](arguments.request)
    except Failure as failure:
        _FAILURE.write_text(json.dumps([failure.reason, str(failure)]))
        _FAILED.write_text(arguments.step)
