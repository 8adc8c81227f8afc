"""The questions that the operator asks before a change. None changes the kernel."""

from controller.agent import driver, kernel, kmm_worker, proof, removal, swap, upcoming, wanted
from controller.agent.kernel import Json, canonical
from controller.agent.record import Record


def _names(request: Json, key: str) -> list[str]:
    return [canonical(name) for name in request.get(key, ())]


def _could_unload(module: str, along: list[str]) -> str:
    proof.note(module, [])
    if kernel.is_loaded(module):
        kernel.refuse_if_modules_disabled()
    # Those that were loaded first lie beneath it. They go after it, so they cannot free it.
    above = [name for name in along if kernel.instance(name) > kernel.instance(module)]
    removal.refuse_if_busy([module], spare=above)
    if kernel.users(module) > 0:
        return f"{module} has references, which may be those of the modules that go with it."
    return f"Nothing holds {module}."


def _image(request: Json) -> tuple[str, Json]:
    record, remove = Record.of(canonical(request["module"])), wanted.out_of_the_way(request)
    if not record.runs(request["digest"]):
        kernel.refuse_if_modules_disabled()
    plan = driver.plan_load(request, record)
    if request.get("modprobe"):
        kmm_worker.check(plan, record.module, _names(request, "order"), remove)
    displaced = swap.in_the_way(plan, remove, record.running)
    source, names = "node" if wanted.from_host(request) else "image", [file.name for file in plan.files] + plan.shared
    message = f"The {source} can serve this kernel with {', '.join(names)}."
    found = {"displaces": displaced, "replaces": [] if record.runs(request["digest"]) else record.running}
    return message, {key: modules for key, modules in found.items() if modules}


def run(request: Json) -> tuple[str, Json]:
    if "pull" in request:
        return "The images are on the node.", {}
    if "unload" in request:
        return _could_unload(canonical(request["unload"]), _names(request, "with")), {}
    if "note" in request:
        kernel.refuse_if_modules_disabled()
        return proof.note(canonical(request["note"]), _names(request, "remove")), {}
    return (upcoming.check(request), {}) if request.get("upcoming") else _image(request)
