"""A Module's modprobe command lines, as the settings that they amount to. A policy passes modprobe no options."""

import getopt
import posixpath
import re
import shlex
from typing import NamedTuple

from api import Json
from api.v1alpha1.kernel_module import canonical
from controller.loaders.kmm.conversion.source import Source
from controller.loaders.kmm.module import present

PATH = "spec.moduleLoader.container.modprobe"

# The options of kmod's modprobe that a load or an unload can have, and the one that SUSE adds.
_LONG_FORMS = {
    "-a": "--all",
    "-b": "--use-blacklist",
    "-C": "--config=",
    "-d": "--dirname=",
    "-f": "--force",
    "-i": "--ignore-install",
    "-n": "--dry-run",
    "-q": "--quiet",
    "-r": "--remove",
    "-s": "--syslog",
    "-S": "--set-version=",
    "-v": "--verbose",
    "-w": "--wait=",
}
_SHORT = "".join(short[1] + ":" * long.endswith("=") for short, long in _LONG_FORMS.items())
_LONG = [
    *(long.removeprefix("--") for long in _LONG_FORMS.values()),
    *("first-time", "force-modversion", "force-vermagic", "allow-unsupported-modules"),
    *("ignore-remove", "remove-dependencies", "remove-holders"),
]
# Options that a policy has no need of, and why.
_NEEDLESS = {
    "--first-time": "the agent proves what is in the kernel, whatever modprobe says",
    **dict.fromkeys(("--verbose", "--quiet", "--syslog"), "it changes only what modprobe prints"),
}
# KMM's worker has its copy of the image's /opt under /tmp. KMM 1 ran modprobe in the image itself.
_IMAGE_ROOTS = ("/opt", "/tmp/opt")
_SHELL_QUOTED = re.compile(r"""'.*'|".*"|[-\w]+=('.*'|[^"']*\\[][ ()*;&|<>!?$][^"']*)""")
_SEVERAL_PARAMETERS = re.compile(r"[-\w]+=[^\s\"']*( +[-\w]+=[^\s\"']*)+")


class Arguments(NamedTuple):
    # By long name, with their values.
    options: dict[str, str]
    words: list[str]


def _parse(arguments: list[str]) -> Arguments:
    """Splits a command line into its parts as modprobe does, which takes an option from anywhere on the line."""
    if not isinstance(arguments, list) or not all(isinstance(each, str) for each in arguments):
        raise TypeError("modprobe's arguments and parameters must be lists of strings")
    # KMM 1's shell would have split an entry such as "-d /opt".
    split = [word for each in arguments for word in (each.split() if each.startswith("-") else [each]) if word]
    options, words = getopt.gnu_getopt(split, _SHORT, _LONG)
    return Arguments({_LONG_FORMS.get(name, name).removesuffix("="): value for name, value in options}, words)


def _parse_or_refuse(source: Source, arguments: list[str], field: str) -> Arguments:
    try:
        return _parse(arguments)
    except getopt.GetoptError as error:
        raise source.refusal(f"{PATH}.{field}: {error}") from None


def _parse_or_lose(source: Source, arguments: list[str], field: str) -> Arguments:
    try:
        return _parse(arguments)
    except getopt.GetoptError as error:
        source.lose(f"{PATH}.{field}", str(error))
        return Arguments({}, [])


def _leave_out(source: Source, options: dict[str, str], field: str, carried: tuple[str, ...] = ()) -> None:
    for option, value in options.items():
        if option in carried or (option == "--dirname" and posixpath.normpath(value) in _IMAGE_ROOTS):
            continue
        if why := _NEEDLESS.get(option):
            source.say(f"left out {option} of modprobe.{field}: {why}")
        else:
            source.lose(f"{option} {value}".strip() + f" in {PATH}.{field}", "a policy passes modprobe no options")


def _without_shell_syntax(source: Source, parameter: str) -> list[str]:
    """The parameters that a shell would have made of this one, since KMM 1 ran modprobe through a shell.

    Double quotes around a value stay, since the kernel removes those itself.
    """
    if not _SHELL_QUOTED.fullmatch(parameter) and not _SEVERAL_PARAMETERS.fullmatch(parameter):
        return [parameter]
    try:
        words = shlex.split(parameter)
    except ValueError:
        return [parameter]
    source.say(
        f"parameter {parameter} became {' and '.join(words)}, as the shell of KMM 1 read it; "
        "KMM 2 has no shell, so a driver that it loaded got the text as written"
    )
    return words


def _in_loading_order(modules: list[str]) -> Json:
    """moduleName and modulesLoadingOrder for modules that load in this order. A Module's list runs the other way."""
    return present(moduleName=modules[-1], modulesLoadingOrder=modules[::-1] if len(modules) > 1 else None)


def _from_raw_args(source: Source, arguments: list[str]) -> tuple[Json, bool]:
    options, words = _parse_or_refuse(source, arguments, "rawArgs.load")
    if not words or "--remove" in options or "--dry-run" in options:
        raise source.refusal(f"{PATH} needs a moduleName, or rawArgs.load that load a module")
    _leave_out(source, options, "rawArgs.load", ("--all",))
    modules, parameters = (words, []) if "--all" in options else (words[:1], words[1:])
    source.say(f"modprobe.rawArgs became a load of {', then '.join(modules)}")
    return _in_loading_order(modules) | {"parameters": parameters}, "--dirname" not in options


def _from_args(source: Source, modprobe: Json) -> Json:
    options, modules = _parse_or_lose(source, (modprobe.get("args") or {}).get("load") or [], "args.load")
    _leave_out(source, options, "args.load", ("--all",))
    among_parameters, parameters = _parse_or_refuse(source, modprobe.get("parameters") or [], "parameters")
    _leave_out(source, among_parameters, "parameters")
    if modules and "--all" in options and not parameters and not modprobe.get("modulesLoadingOrder"):
        source.say("the modules of modprobe.args.load became modulesLoadingOrder")
        return _in_loading_order([*modules, modprobe["moduleName"]])
    if modules:
        source.lose(f"{' '.join(modules)} in {PATH}.args.load", "put modules and parameters in the policy's own fields")
    return {"parameters": parameters}


def _account_for_unload(source: Source, arguments: list[str], field: str, settings: Json) -> None:
    options, modules = _parse_or_lose(source, arguments, field)
    _leave_out(source, options, field, ("--remove", "--all"))
    loaded = set(map(canonical, [settings["moduleName"], *(settings.get("modulesLoadingOrder") or ())]))
    if others := [name for name in modules if canonical(name) not in loaded]:
        source.lose(f"{' '.join(others)} in {PATH}.{field}", "a policy unloads only what its load brought in")


def plain_modprobe(source: Source) -> tuple[Json, bool]:
    """The modprobe section with no args, rawArgs or dirName; and whether it loads the node's own modules."""
    modprobe = source.container.get("modprobe") or {}
    settings = {name: value for name, value in modprobe.items() if name not in ("args", "rawArgs", "dirName")}
    raw = modprobe.get("rawArgs") or {}
    if raw.get("load") or not modprobe.get("moduleName"):
        # KMM then passes modprobe nothing else.
        field, (found, from_host) = "rawArgs", _from_raw_args(source, raw.get("load") or [])
        source.lose_all_but(("rawArgs", "dirName", "firmwarePath"), modprobe, PATH)
        settings = present(firmwarePath=modprobe.get("firmwarePath"))
    else:
        field, found, from_host = "args", _from_args(source, modprobe), False
    if not from_host and posixpath.normpath(modprobe.get("dirName") or "/opt") != "/opt":
        source.lose(f"{PATH}.dirName", "the image must have its modules under /opt/lib/modules")
    settings |= found
    parameters = settings.get("parameters") or ()
    settings["parameters"] = [word for each in parameters for word in _without_shell_syntax(source, each)]
    _account_for_unload(source, (modprobe.get(field) or {}).get("unload") or [], f"{field}.unload", settings)
    return settings, from_host
