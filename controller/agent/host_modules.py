"""source: Host. The node's own modules, of which some may be built in, or loaded by someone else.

One that needs nothing but to be there is shared: modprobe loads it if it is absent, and no edit reloads it. One that
needs settings of ours, or lies on top of such a one, is inserted and recorded as an image's would be.
"""

from pathlib import Path

from controller.agent import image, kernel, parameters, wanted
from controller.agent.image import LoadPlan
from controller.agent.kernel import Failure, Json
from controller.agent.module_file import ModuleFile
from controller.agent.record import Record


def _file(name: str) -> ModuleFile | None:
    paths = (Path(path) for path in kernel.host_chain(name) or () if kernel.module_name(path) == name)
    return next((ModuleFile(name, path) for path in paths if path.is_file()), None)


def _is_built_in(name: str) -> bool:
    return f"builtin {name}" in kernel.modprobe("--show-depends", "--", name).stdout.splitlines()


def _refuse_unless_usable_as_it_is(name: str, asked: list[str]) -> None:
    """For a module that the agent may not load, or cannot."""
    if kernel.is_loaded(name):
        if differences := parameters.differences(name, asked):
            raise Failure("AlreadyLoaded", f"Something else has loaded {name}, and {differences}.")
    elif not _is_built_in(name):
        raise Failure("ModuleNotOnHost", f"The node has no module {name} for kernel {kernel.release()}.")
    elif differences := parameters.differences(name, asked):
        raise Failure("BuiltIn", f"{name} is built into this kernel, and {differences}.")


def plan_load(request: Json, record: Record) -> LoadPlan:
    image.refuse_other_kernel(request)
    named, remove = wanted.modules(request), wanted.out_of_the_way(request)
    replaceable, plan, seen = {*record.running, *record.borrowed, *remove}, LoadPlan(), set()

    def needs_inserting(file: ModuleFile) -> bool:
        has_settings = file.name in named and (named[file.name] or request.get("hostNetwork") or file.name in remove)
        return bool(has_settings) or any(each.name in file.dependencies for each in plan.files)

    def visit(name: str) -> None:
        if name in seen:
            return
        seen.add(name)
        if file := _file(name):
            image.check_parameters(file, named.get(name, []))
        if file is None or (kernel.is_loaded(name) and name not in replaceable):
            _refuse_unless_usable_as_it_is(name, named.get(name, []))
            return
        for dependency in file.dependencies:
            visit(dependency)
        if not needs_inserting(file):
            plan.steps.append(name)
            return
        plan.steps += [*filter(kernel.host_chain, file.soft_dependencies("pre")), file]
        plan.afterwards += filter(kernel.host_chain, file.soft_dependencies("post"))

    for name in named:
        visit(name)
    plan.shared = [name for name in named if name not in (file.name for file in plan.files)]
    return plan


def needed(request: Json) -> set[str]:
    """The modules that the request names, and all that those need."""
    return {kernel.module_name(path) for name in wanted.modules(request) for path in kernel.host_chain(name) or ()}


def running(request: Json, record: Record) -> list[str]:
    """The request's modules, which must all be in the kernel with its parameters. It only looks."""
    named = wanted.modules(request)
    # What the agent has loaded itself need not show its parameters.
    if record.runs(request["digest"]):
        return list(named)
    for name, asked in named.items():
        if not kernel.is_loaded(name) and not _is_built_in(name):
            raise Failure("WrongModule", f"{name} is not loaded.")
        if differences := parameters.differences(name, asked):
            raise Failure("WrongModule", f"{name} is loaded, but {differences}.")
    return list(named)
