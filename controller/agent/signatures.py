"""Signs compiled modules with the node's own key, as its DKMS would. The key never leaves the host's files."""

import re
from pathlib import Path

from controller.agent import kernel, system
from controller.agent.kernel import Failure

_NO_KEY = 3
# It runs on the host. DKMS's settings are shell, and may use $kernelver. Ubuntu has a place of its own for the key.
_SIGN = f"""kernelver=$1; shift
for file in /etc/dkms/framework.conf /etc/dkms/framework.conf.d/*.conf; do [ ! -f "$file" ] || . "$file"; done
if [ -z "$mok_signing_key" ] && [ -f /var/lib/shim-signed/mok/MOK.der ]; then
  mok_signing_key=/var/lib/shim-signed/mok/MOK.priv mok_certificate=/var/lib/shim-signed/mok/MOK.der
fi
key=${{mok_signing_key:-/var/lib/dkms/mok.key}} certificate=${{mok_certificate:-/var/lib/dkms/mok.pub}}
[ -f "$certificate" ] || {{ echo "It has no $certificate." >&2; exit {_NO_KEY}; }}
headers=/lib/modules/$kernelver/build
hash=$(sed -n 's/^CONFIG_MODULE_SIG_HASH="\\(.*\\)"$/\\1/p' "$headers/.config")
for module; do
  "${{sign_file:-$headers/scripts/sign-file}}" "${{hash:-sha256}}" "$key" "$certificate" "$module" < /dev/null || exit 1
done
"""


def are_enforced() -> bool:
    locked_down = re.search(r"\[(integrity|confidentiality)\]", kernel.read(Path("/sys/kernel/security/lockdown")))
    return bool(locked_down) or kernel.read(kernel.MODULES / "module/parameters/sig_enforce") == "Y"


def sign(modules: list[Path], release: str) -> None:
    """In place, at paths that the host has too. Where it cannot be done, and need not, they stay unsigned."""
    result = system.run("sh", "-c", _SIGN, "sign", release, *modules)
    if result.returncode and are_enforced():
        reason = "KeyRejected" if result.returncode == _NO_KEY else "BadSigningKey"
        words = " ".join(result.stderr.split())
        raise Failure(reason, f"This kernel loads only signed modules, and the node's DKMS key cannot sign. {words}")
