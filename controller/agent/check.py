"""The questions that the operator asks before a change, and what readies a node for KMM. None changes the kernel."""

from controller.agent import (
    boot,
    driver,
    firmware,
    kernel,
    kmm_firmware,
    kmm_worker,
    links,
    proof,
    removal,
    services,
    swap,
    upcoming,
    wanted,
)
from controller.agent.kernel import Json, canonical
from controller.agent.record import Record


def _names(request: Json, key: str) -> list[str]:
    return [canonical(name) for name in request.get(key, ())]


def _could_unload(module: str, along: list[str]) -> str:
    proof.note(module, [])
    kmm_firmware.save_updates(module)
    if kernel.is_loaded(module):
        kernel.refuse_if_modules_disabled()
    # Those that were loaded first lie beneath it. They go after it, so they cannot free it.
    above = [name for name in along if kernel.instance(name) > kernel.instance(module)]
    removal.refuse_if_busy([module], spare=above)
    links.refuse_to_delete_any([module, *along])
    if kernel.users(module) > 0:
        return f"{module} has references, which may be those of the modules that go with it."
    return f"Nothing holds {module}."


def _before_the_drain(request: Json) -> str:
    """The pod has pulled its images by now. This refuses what the node itself would make of the change."""
    record = Record.of(canonical(request.get("module", "")))
    if request.get("atBoot"):
        boot.refuse_if_unavailable()
    if "replacesLive" in request:
        links.refuse_to_delete_any(record.running + _names(request, "replacesLive"), is_drained=False)
    if "parametersByKMM" in request:
        kmm_worker.refuse_to_drop_options(record, request["parametersByKMM"])
    return "The images are on the node."


def _before_kmm_loads(request: Json) -> str:
    kernel.refuse_if_modules_disabled()
    module, remove = canonical(request["note"]), _names(request, "remove")
    links.refuse_to_delete_any(remove)
    services.stop(request.get("hostServices", ()) if any(map(kernel.is_loaded, remove)) else (), [module])
    saved = kmm_firmware.save(module)
    return proof.note(module, remove) + (f" Saved {saved} of the host's firmware files." if saved else "")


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
    found = {
        "displaces": displaced,
        "replaces": [] if record.runs(request["digest"]) else record.running,
        "warnings": firmware.warning(plan.files, plan.firmware),
    }
    return message, {key: value for key, value in found.items() if value}


def run(request: Json) -> tuple[str, Json]:
    if "pull" in request:
        return _before_the_drain(request), {}
    if "unload" in request:
        return _could_unload(canonical(request["unload"]), _names(request, "with")), {}
    if "note" in request:
        return _before_kmm_loads(request), {}
    return (upcoming.check(request), {}) if request.get("upcoming") else _image(request)
