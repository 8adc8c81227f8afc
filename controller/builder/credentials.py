"""A Secret's registry credentials, read as the kubelet reads them, and written as buildah does."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from controller.agent.kernel import Failure, Json

DOCKER_HUB = "docker.io"


def _scope(key: str) -> str:
    """A host, and perhaps a path."""
    bare = re.sub(r"^https?://|/v[12]/?$|/$", "", key)
    return re.sub(r"^(index|registry-1)\.docker\.io", DOCKER_HUB, bare)


def _entry(given: Json) -> Json:
    """buildah reads no user and password, and takes a token only beside an "auth"."""
    pair = f"{given.get('username') or '<token>'}:{given.get('password', '')}"
    token = {"identitytoken": given["identitytoken"]} if given.get("identitytoken") else {}
    auth = given.get("auth") or (b64encode(pair.encode()).decode() if given.get("username") or token else "")
    return {"auth": auth, **token} if auth else {}


def _is_like(host: str, pattern: str) -> bool:
    """A * stands within one part of the name, and never for a port."""
    parts, patterns = re.split(r"([.:])", host), re.split(r"([.:])", pattern)
    return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))


def for_hosts(auths: Json, hosts: Iterable[str]) -> Json:
    """The "auths" of a Docker config.json, with each wildcard written out for those hosts."""
    entries = {_scope(key): entry for key, given in auths.items() if (entry := _entry(given))}
    written_out = {
        host + slash + path: entry
        for (pattern, slash, path), entry in ((scope.partition("/"), entry) for scope, entry in entries.items())
        for host in hosts
        if "*" in pattern and _is_like(host, pattern)
    }
    return written_out | {scope: entry for scope, entry in entries.items() if "*" not in scope}


def for_repository(host: str, repository: str, auths: Json) -> Json:
    """The entry with the longest matching path. Empty if there is none."""
    entries = for_hosts(auths, [host])
    matching = [scope for scope in entries if f"{host}/{repository}/".startswith(f"{scope}/")]
    return entries[max(matching, key=len)] if matching else {}


def in_secret(folder: Path, field: str) -> Json:
    """Of a mounted Secret of either type. `field` is what names it in the policy. Empty if none is mounted."""
    if not folder.exists():
        return {}
    try:
        if (older := folder / ".dockercfg").exists():
            return {key: dict(entry) for key, entry in json.loads(older.read_bytes()).items()}
        auths = json.loads((folder / ".dockerconfigjson").read_bytes())["auths"]
        return {key: dict(entry) for key, entry in auths.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        message = f"The Secret of {field} is not a registry's, as `kubectl create secret docker-registry` makes one."
        raise Failure("BuildInputMissing", message) from None
