"""Requests to the API server. The kubernetes package gives login, token refresh and transport; objects stay dicts."""

import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import orjson
import urllib3
from kubernetes import config
from kubernetes.client import Configuration
from kubernetes.client.rest import RESTClientObject
from urllib3.util import create_urllib3_context

from api import VERSION, Json, kinds, labels
from controller.kube import server_time

MERGE = "application/merge-patch+json"
STRATEGIC_MERGE = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY = "application/apply-patch+yaml"
_JSON = "application/json"
METADATA_LIST = f"{_JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

_TIMEOUT = 15.0
_THROTTLED_ATTEMPTS = 3
_LONGEST_RETRY_AFTER = 10
# A decoded Node or pod takes about 100 KB until it is trimmed.
_OBJECTS_A_PAGE = 50


class ApiError(Exception):
    """A refusal, or with status 0 a request whose outcome is unknown."""

    def __init__(self, status: int, message: str, causes: dict[str, str] | None = None) -> None:
        super().__init__(message)
        # Further messages, by their reason.
        self.status, self.causes = status, causes or {}


def kind_of(obj: Json) -> kinds.Kind:
    return kinds.BY_NAME[obj["apiVersion"], obj["kind"]]


def path_of(obj: Json) -> str:
    kind, namespace = kind_of(obj), obj["metadata"].get("namespace", "")
    if kind in kinds.EITHER_SCOPE:
        kind = kind._replace(namespaced=bool(namespace))
    return kind.path(namespace, obj["metadata"]["name"])


def _pool(configuration: Any) -> urllib3.PoolManager:
    """Verifies as kubectl does. From Python 3.13 the default refuses a CA with no keyUsage, as MicroK8s's is."""
    pool: urllib3.PoolManager = RESTClientObject(configuration).pool_manager
    options = pool.connection_pool_kw
    context = create_urllib3_context(cert_reqs=options["cert_reqs"], verify_flags=ssl.VERIFY_X509_PARTIAL_CHAIN)
    if not (options["ca_certs"] or options["ca_cert_data"]):
        context.load_default_certs()
    # Once, since threads share the context and loading a key is not safe beside a handshake.
    if certificate := options.pop("cert_file"):
        context.load_cert_chain(certificate, options.pop("key_file"))
    options["ssl_context"] = context
    return pool


class Client:
    def __init__(self, log_in: Callable[[Any], None]) -> None:
        self._log_in, configuration = log_in, Configuration()
        log_in(configuration)
        configuration.retries = False
        configuration.keep_alive = True
        configuration.connection_pool_maxsize = 64
        self._configuration = configuration
        self._pool = _pool(configuration)
        self.may_write: Callable[[], bool] = lambda: True
        self.on_response: Callable[[str, int, float], None] = lambda method, status, seconds: None

    @classmethod
    def from_kubeconfig(cls, path: str | None, context: str | None = None) -> "Client":
        return cls(lambda into: config.load_kube_config(path, context, into, persist_config=False))

    @classmethod
    def in_cluster(cls) -> "Client":
        return cls(config.load_incluster_config)

    def sibling(self) -> "Client":
        """The same login, with connections and hooks of its own."""
        return Client(self._log_in)

    def _refuse_unless_leading(self) -> None:
        if not self.may_write():
            raise ApiError(0, "not the leader")

    def _while_leading(self, content: bytes) -> Iterator[bytes]:
        """A write's body, which is sent only if this process still leads once it has connected and sent the headers.

        It can be frozen in either for longer than its Lease, and the server does nothing without the body.
        """
        self._refuse_unless_leading()
        yield content

    def _send(
        self, method: str, path: str, query: Json, body: object, headers: dict[str, str], timeout: float
    ) -> urllib3.BaseHTTPResponse:
        headers, content = {"Accept": _JSON, "User-Agent": f"{labels.OPERATOR}/{VERSION}", **headers}, None
        if method != "GET":
            self._refuse_unless_leading()
            content = orjson.dumps(body)
            headers["Content-Length"] = str(len(content))
        for login in self._configuration.auth_settings().values():
            if login["value"]:
                headers[login["key"]] = login["value"]
        parameters = urlencode({key: value for key, value in query.items() if value})
        started, status = time.monotonic(), 0
        try:
            response: urllib3.BaseHTTPResponse = self._pool.urlopen(
                method,
                f"{self._configuration.host}{path}{parameters and '?'}{parameters}",
                body=content and self._while_leading(content),
                headers=headers,
                timeout=urllib3.Timeout(connect=min(timeout, 5), read=timeout),
                preload_content="watch" not in query,
                redirect=False,
            )
            status = response.status
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, f"cannot reach {self._configuration.host}: {type(error).__name__}") from error
        finally:
            self.on_response("WATCH" if "watch" in query else method, status, time.monotonic() - started)
        if date := response.headers.get("Date"):
            server_time.correct(date, time.monotonic() - started)
        if status == 401:
            # The token may have rotated sooner than the library would look.
            with suppress(config.ConfigException, OSError):
                self._log_in(self._configuration)
        return response

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Json | None = None,
        content_type: str = _JSON,
        accept: str = _JSON,
        timeout: float = _TIMEOUT,
        attempts: int = _THROTTLED_ATTEMPTS,
    ) -> Json:
        """Retries only when told to by Retry-After; anything else is for the caller's next pass."""
        while True:
            headers = {"Content-Type": content_type, "Accept": accept}
            response = self._send(method, path, query or {}, body, headers, timeout)
            if response.status < 300:
                return _decode(response.data)
            attempts -= 1
            delay = response.headers.get("Retry-After", "")
            if not attempts or not delay.isdigit():
                raise _refusal(response)
            time.sleep(min(int(delay), _LONGEST_RETRY_AFTER))

    def get(self, path: str) -> Json | None:
        try:
            return self.request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def text(self, path: str, **query: str) -> str:
        response = self._send("GET", path, query, None, {"Accept": "*/*"}, _TIMEOUT)
        if response.status != 200:
            raise _refusal(response)
        return response.data.decode(errors="replace")

    def pages(self, path: str, accept: str = _JSON, **query: str) -> Iterator[Json]:
        token = ""
        while True:
            page = self.request(
                "GET", path, query={**query, "limit": _OBJECTS_A_PAGE, "continue": token}, accept=accept
            )
            yield page
            if not (token := page["metadata"].get("continue", "")):
                return

    def items(self, path: str, **query: str) -> Iterator[Json]:
        for page in self.pages(path, **query):
            yield from page["items"] or ()

    def watch(self, path: str, version: str, seconds: int, accept: str = _JSON, **query: str) -> Iterator[Json]:
        """A connection silent past the server's own deadline raises."""
        options = {"watch": "1", "resourceVersion": version, "timeoutSeconds": seconds, "allowWatchBookmarks": "true"}
        headers = {"Accept": accept.replace("MetadataList", "Metadata")}
        response = self._send("GET", path, query | options, None, headers, seconds * 1.2 + 1)
        try:
            if response.status != 200:
                raise _refusal(response)
            rest = b""
            for chunk in response.stream(1 << 16):
                *lines, rest = (rest + chunk).split(b"\n")
                yield from map(_decode, filter(None, lines))
            if rest:
                raise ApiError(0, "watch cut in mid-line")
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, f"watch broken: {type(error).__name__}") from error
        finally:
            response.close()
            response.release_conn()

    def create(self, obj: Json) -> Json:
        return self.request("POST", kind_of(obj).path(obj["metadata"].get("namespace", "")), obj)

    def patch(self, path: str, body: object, content_type: str = MERGE) -> Json:
        return self.request("PATCH", path, body, content_type=content_type)

    def apply(self, obj: Json, manager: str = labels.OPERATOR) -> Json:
        query = {"fieldManager": manager, "force": "true"}
        return self.request("PATCH", path_of(obj), obj, content_type=APPLY, query=query)

    def delete(self, path: str, uid: str = "", **options: object) -> Json | None:
        """Returns the object if the server does. With a uid, a newer object of the same name is left alone."""
        try:
            reply = self.request("DELETE", path, {**options, "preconditions": {"uid": uid} if uid else None})
            # The reply may be a Status or, if another delete came first, the object with no version.
            return reply if "resourceVersion" in reply["metadata"] else None
        except ApiError as error:
            if error.status in (404, 409):
                return None
            raise


def _decode(data: bytes) -> Json:
    try:
        decoded: Json = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise ApiError(0, "the API server's reply is not JSON") from error
    return decoded


def _refusal(response: urllib3.BaseHTTPResponse) -> ApiError:
    try:
        reply = orjson.loads(response.data)
        listed = (reply.get("details") or {}).get("causes") or ()
        causes = {each.get("reason", ""): each.get("message", "") for each in listed}
        return ApiError(response.status, reply["message"], causes)
    except (orjson.JSONDecodeError, KeyError, TypeError, AttributeError):
        return ApiError(response.status, f"HTTP {response.status} {response.reason}")
