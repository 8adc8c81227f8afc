"""Signs kernel modules as the kernel's sign-file does."""

import gzip
import lzma
import re
import struct
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization.pkcs7 import PKCS7Options, PKCS7SignatureBuilder

from controller.agent.kernel import Failure
from controller.agent.module_file import decompress

BAD_KEY, NOTHING_TO_SIGN = "BadSigningKey", "NothingToSign"
_MAGIC, _TRAILER, _PKCS7 = b"~Module signature appended~\n", struct.Struct(">5B3xI"), 2
_OPTIONS = (PKCS7Options.DetachedSignature, PKCS7Options.Binary, PKCS7Options.NoAttributes, PKCS7Options.NoCerts)


def _zstd(content: bytes) -> bytes:
    return subprocess.run(["zstd", "-c"], input=content, capture_output=True, check=True).stdout


# The kernel's own xz decoder knows only CRC32, and has a small dictionary.
_XZ = partial(lzma.compress, check=lzma.CHECK_CRC32, filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 2**20}])
_COMPRESS: dict[str, Callable[[bytes], bytes]] = {".xz": _XZ, ".gz": gzip.compress, ".zst": _zstd}


class Signer:
    def __init__(self, key: bytes, certificate: bytes) -> None:
        try:
            private = serialization.load_pem_private_key(key, password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise Failure(BAD_KEY, 'keySecret needs a PEM private key with no password, as its key "key".') from None
        try:
            self._certificate = x509.load_der_x509_certificate(certificate)
        except ValueError:
            raise Failure(BAD_KEY, 'certSecret needs a certificate in DER, and not PEM, as its key "cert".') from None
        if not isinstance(private, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
            raise Failure(BAD_KEY, "The key is neither RSA nor ECDSA.")
        if private.public_key() != self._certificate.public_key():
            subject = self._certificate.subject.rfc4514_string()
            raise Failure(BAD_KEY, f"The key does not belong to the certificate of {subject}.")
        self._key = private

    def signed(self, module: bytes) -> bytes:
        module = _unsigned(module)
        builder = PKCS7SignatureBuilder().set_data(module).add_signer(self._certificate, self._key, hashes.SHA256())
        signature = builder.sign(serialization.Encoding.DER, _OPTIONS)
        return module + signature + _TRAILER.pack(0, 0, _PKCS7, 0, 0, len(signature)) + _MAGIC

    def sign_file(self, path: Path) -> None:
        # The container has no temporary folder.
        with tempfile.TemporaryFile(dir=path.parent) as plain:
            decompress(path, plain)
            plain.seek(0)
            content = plain.read()
        if not content.startswith(b"\x7fELF"):
            raise Failure(NOTHING_TO_SIGN, f"filesToSign matches {path.name}, which is not a kernel module.")
        path.write_bytes(_COMPRESS.get(path.suffix, bytes)(self.signed(content)))


def _unsigned(module: bytes) -> bytes:
    while module.endswith(_MAGIC):
        end = len(module) - len(_MAGIC) - _TRAILER.size
        module = module[: end - _TRAILER.unpack_from(module, end)[-1]]
    return module


def files_to_sign(root: Path, entries: list[list[str]]) -> list[Path]:
    """Each entry is one glob in all its spellings. A link that leaves the image could lead to the key."""
    found = set[Path]()
    for spellings in entries:
        # As in the shell that KMM uses, ** is no more than *.
        patterns = (re.sub(r"\*+", "*", each).lstrip("/") for each in spellings)
        matches = {path.resolve() for pattern in patterns for path in root.glob(pattern)}
        if not (files := {path for path in matches if path.is_file() and path.is_relative_to(root)}):
            raise Failure(NOTHING_TO_SIGN, f"No file in the image matches {spellings[0]}.")
        found |= files
    return sorted(found)
