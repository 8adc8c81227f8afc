"""Asks a registry about an image. Only a 404 means that it is absent."""

import json
import re
import ssl
from collections.abc import Iterable
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from controller.agent.kernel import Failure, Json
from controller.builder import credentials
from controller.builder.credentials import DOCKER_HUB

DENIED, UNTRUSTED, UNREACHABLE = "RegistryDenied", "RegistryUntrusted", "RegistryUnreachable"
_DOCKER_HUB_API = "registry-1.docker.io"
# Without its type here, an image that exists gets a 404.
_ACCEPT = ", ".join(
    [
        "application/vnd.oci.image.manifest.v1+json",
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.docker.distribution.manifest.v2+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
    ]
)
_TIMEOUT_SECONDS = 20


class Reference(NamedTuple):
    host: str
    repository: str
    # A tag or a digest.
    version: str

    @classmethod
    def parse(cls, image: str) -> "Reference":
        name, _, digest = image.partition("@")
        host, slash, path = name.partition("/")
        if not slash or not (re.search("[.:]", host) or host == "localhost"):
            host, path = DOCKER_HUB, name
        repository, _, tag = path.partition(":")
        if host == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(host, repository, digest or tag or "latest")


class Access(NamedTuple):
    # The "auths" of a Docker config.json.
    auths: Json = {}  # noqa: RUF012 (never changed)
    allows_http: bool = False
    verifies: bool = True
    # Trusted beside the system's.
    authorities: Iterable[Path] = ()
    # Quay says 404 of a repository that does not exist yet only to one who could make it.
    may_push: bool = False


class Repository:
    def __init__(self, image: str, access: Access) -> None:
        self._image, self._access = Reference.parse(image), access
        self._scheme, self._authorization = "https", ""
        self._credentials = credentials.for_repository(self._image.host, self._image.repository, access.auths)
        self._tls = ssl.create_default_context()
        # From Python 3.13 that refuses a CA from plain `openssl req -x509`, which buildah and the nodes accept.
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        for path in access.authorities:
            try:
                self._tls.load_verify_locations(path)
            except ssl.SSLError:
                raise Failure(UNTRUSTED, f"{path.name} is not a certificate in PEM.") from None
        if not access.verifies:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE

    def labels(self) -> Json | None:
        """None if the image is absent. An index of several images has none."""
        host = self._image.host
        try:
            if (manifest := self._get_if_present(f"manifests/{self._image.version}")) is None:
                return None
            config = self._get(f"blobs/{manifest['config']['digest']}") if "config" in manifest else {}
            return (config.get("config") or {}).get("Labels") or {}
        except HTTPError as error:
            if error.code in (401, 403):
                given = "the credentials" if self._credentials else "a request with none"
                raise Failure(DENIED, f"{host} wants other credentials: it answers {error.code} to {given}.") from None
            raise Failure(UNREACHABLE, f"{host} answers {error.code} {error.reason}.") from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, ssl.SSLError):
                raise Failure(UNTRUSTED, f"TLS to {host} fails: {cause}") from None
            raise Failure(UNREACHABLE, f"{host} cannot be asked: {cause}") from None

    def _get_if_present(self, path: str) -> Json | None:
        try:
            return self._get(path)
        except HTTPError as error:
            # A 404 from the token service says nothing of the image.
            if error.code == 404 and error.url.endswith(path):
                return None
            raise

    def _get(self, path: str) -> Json:
        host = _DOCKER_HUB_API if self._image.host == DOCKER_HUB else self._image.host
        try:
            return self._open(f"{self._scheme}://{host}/v2/{self._image.repository}/{path}", self._authorization)
        except HTTPError as error:
            if error.code != 401 or self._authorization or not (answer := self._answer(error)):
                raise
            self._authorization = answer
        except OSError:
            if self._scheme == "http" or not self._access.allows_http:
                raise
            self._scheme = "http"
        return self._get(path)

    def _answer(self, refusal: HTTPError) -> str:
        scheme, _, fields = refusal.headers.get("WWW-Authenticate", "").partition(" ")
        basic = f"Basic {self._credentials['auth']}" if self._credentials else ""
        if scheme.lower() != "bearer":
            return basic
        challenge = dict(re.findall(r'(\w+)="([^"]*)"', fields))
        if not challenge.get("realm", "").startswith(("https://", f"{self._scheme}://")):
            return ""
        actions = "pull,push" if self._access.may_push else "pull"
        query = {"service": challenge.get("service", ""), "scope": f"repository:{self._image.repository}:{actions}"}
        if token := self._credentials.get("identitytoken"):
            form = query | {"grant_type": "refresh_token", "refresh_token": token, "client_id": "kmod-operator"}
            granted = self._open(challenge["realm"], "", urlencode(form).encode())
        else:
            granted = self._open(f"{challenge['realm']}?{urlencode(query)}", basic)
        return f"Bearer {granted.get('token') or granted.get('access_token')}"

    def _open(self, url: str, authorization: str, form: bytes | None = None) -> Json:
        request = Request(url, form, headers={"Accept": _ACCEPT})
        if authorization:
            # Blobs are often served by another host.
            request.add_unredirected_header("Authorization", authorization)
        with urlopen(request, timeout=_TIMEOUT_SECONDS, context=self._tls) as response:
            content: Json = json.load(response)
        return content
