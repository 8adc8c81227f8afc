"""Runs in a guest's pod: a device plugin that offers /dev/kt, the device of the test driver kt_main."""

import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc  # type: ignore[import-untyped]

_SOCKETS = Path("/var/lib/kubelet/device-plugins")
_DEVICE = b"/dev/kt"


def _message(*fields: tuple[int, bytes]) -> bytes:
    """Protobuf, for fields that are all text or messages, and short."""
    return b"".join(bytes([number << 3 | 2, len(value)]) + value for number, value in fields)


def _list_and_watch(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
    health = b"Healthy" if Path("/sys/class/misc/kt").exists() else b"Unhealthy"
    yield _message((1, _message((1, b"kt0"), (2, health))))
    while context.is_active():
        time.sleep(5)


def _allocate(request: bytes, context: grpc.ServicerContext) -> bytes:
    return _message((1, _message((3, _message((1, _DEVICE), (2, _DEVICE), (3, b"rw"))))))


if __name__ == "__main__":
    # Process 1 ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    calls = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(_list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(_allocate),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", calls)])
    server.add_insecure_port(f"unix:{_SOCKETS}/kt.sock")
    server.start()
    kubelet = grpc.insecure_channel(f"unix:{_SOCKETS}/kubelet.sock", [("grpc.default_authority", "localhost")])
    registration = _message((1, b"v1beta1"), (2, b"kt.sock"), (3, b"example.com/kt"))
    kubelet.unary_unary("/v1beta1.Registration/Register")(registration)
    server.wait_for_termination()
