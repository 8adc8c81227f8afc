"""The host's network links that go with a driver: what lies on top of them, and how they were set up."""

import json
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from ipaddress import ip_interface
from pathlib import Path

from controller.agent import devices, kernel, system
from controller.agent.kernel import Failure, Json

_NET = devices.SYS / "class/net"
_STACKED_KINDS = ("vlan", "macvlan", "macvtap", "ipvlan", "ipvtap")
# How long the host's own network manager has to set a link up again.
MANAGER_SECONDS = 15.0
_ROUTE_WORDS = {"gateway": "via", "metric": "metric", "table": "table", "prefsrc": "src"}


def _ip(*arguments: str, network: Path = system.NETWORK) -> list[Json]:
    shown = system.run("ip", "-json", "-details", *arguments, network=network)
    return json.loads(shown.stdout) if shown.returncode == 0 and shown.stdout.strip() else []


def _of(modules: Collection[str]) -> list[Path]:
    """The links of these modules' devices, which the kernel deletes as the modules go."""
    places = {device.path.resolve() for device in devices.bound_to(modules)}
    return [link for link in sorted(_NET.glob("*")) if not places.isdisjoint(link.resolve().parents)]


def _host_modules(link: Path) -> list[str]:
    return system.run("modprobe", "--resolve-alias", "--", kernel.read(link / "device/modalias")).stdout.split()


def host_modules_for(modules: Collection[str]) -> list[str]:
    """The host's own drivers for these modules' NICs."""
    return sorted({name for link in _of(modules) for name in _host_modules(link)})


def _is_in_use(link: Path) -> bool:
    addresses = _shown(link.name).get("addr_info", ())
    return any(link.glob("upper_*")) or any(each["scope"] == "global" for each in addresses)


def with_no_other_driver(modules: Collection[str]) -> list[str]:
    """The links that the host uses, and would not have after a boot without these modules."""
    kept_out = re.findall(
        r"^blacklist (\w+)", system.run("modprobe", "--showconfig", "--dirname=/nonexistent").stdout, re.MULTILINE
    )
    return [link.name for link in _of(modules) if _is_in_use(link) and set(_host_modules(link)) <= set(kept_out)]


def _on_the_host(link: Path) -> list[str]:
    """A bond or a bridge is its master, and outlives it."""
    uppers = (upper for upper in sorted(link.glob("upper_*")) if upper.resolve() != (link / "master").resolve())
    return [upper.name.removeprefix("upper_") for upper in uppers]


def _other_networks() -> Iterator[Path]:
    seen = {system.NETWORK.readlink()}
    for network in system.PROCESSES.glob("[0-9]*/ns/net"):
        with suppress(OSError):
            if (identity := network.readlink()) not in seen:
                seen.add(identity)
                yield network


def _in_pods(link: Path) -> list[str]:
    index = int((link / "ifindex").read_text())
    return [
        f"a pod's {each['ifname']}"
        for network in _other_networks()
        for each in _ip("link", network=network)
        if each.get("link_index") == index and each.get("linkinfo", {}).get("info_kind") in _STACKED_KINDS
    ]


def refuse_to_delete_any(modules: Collection[str], *, is_drained: bool = True) -> None:
    """Nothing would make such a link again. Before a drain the pods' links do not count, since they may yet go."""
    for link in _of(modules):
        if on_top := _on_the_host(link) or (_in_pods(link) if is_drained else []):
            raise Failure(
                "ModuleInUse",
                f"Unloading the driver of {link.name} would delete {', '.join(on_top[:4])}, on top of it. "
                "Set loadAtBoot, with strategy: Reboot.",
            )


def _set_up_commands(name: str) -> list[list[str]]:
    """The arguments with which ip would give a new link what this one has. None if it is down."""
    link = _shown(name)
    if "UP" not in link.get("flags", ()):
        return []
    commands = [["link", "set", "dev", name, "master", link["master"]]] if "master" in link else []
    commands.append(["link", "set", "dev", name, "mtu", str(link["mtu"]), "up"])
    addresses = (f"{each['local']}/{each['prefixlen']}" for each in link["addr_info"] if each["scope"] == "global")
    commands += (["address", "replace", address, "dev", name] for address in addresses)
    for family in ("-4", "-6"):
        routes = (each for each in _ip(family, "route", "show", "table", "all", "dev", name))
        # A gateway must be in reach before a route can go by it.
        for route in sorted(routes, key=lambda each: "gateway" in each):
            options = [part for key, word in _ROUTE_WORDS.items() if key in route for part in (word, str(route[key]))]
            if route["protocol"] != "kernel":
                commands.append([family, "route", "replace", route["dst"], "dev", name, *options])
    return commands


def noted(modules: Collection[str]) -> dict[str, list[list[str]]]:
    """By name, how to set up again each link that is up, and will go with these modules."""
    return {link.name: commands for link in _of(modules) if (commands := _set_up_commands(link.name))}


def _shown(name: str) -> Json:
    return next(iter(_ip("address", "show", "dev", name)), {})


def _is_up(name: str) -> bool:
    return "UP" in _shown(name).get("flags", ())


def _is_bare(name: str, commands: list[list[str]]) -> bool:
    """Whether it lacks the master that it had, or any address of a family that it had. DHCP may give it another."""
    link = _shown(name)
    had = {ip_interface(command[2]).version for command in commands if command[0] == "address"}
    has = {ip_interface(each["local"]).version for each in link.get("addr_info", ()) if each["scope"] == "global"}
    return not had <= has or ("master" in commands[0] and "master" not in link)


def set_up_again(links: dict[str, list[list[str]]]) -> None:
    """Those that nothing else does. Some hosts set a link up only at boot, and would otherwise be cut off for good.

    One that something has raised gets longer, for its switch to forward and DHCP to answer.
    """
    began, waiting = time.monotonic(), list(links)
    while waiting := [name for name in waiting if not _is_up(name) or _is_bare(name, links[name])]:
        time.sleep(1)
        for name in list(waiting):
            if time.monotonic() - began > MANAGER_SECONDS * (3 if _is_up(name) else 1):
                waiting.remove(name)
                for command in links[name]:
                    system.run("ip", *command)
