"""The power fails at each step of a swap. The guest then loses all that it had not written to its disk."""

import pytest

from hack.vm.kernels import kernel
from tests.kernel.agent_guest import AgentGuest

STEPS = [
    "kept.keep_files",
    "attempts.note",
    "removal.remove",
    "insertion.insert",
    "binding.confirm",
    "attempts.strike_off_in_time",
]


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    guest = AgentGuest(tmp_path_factory.mktemp("guest"), kernel("6.12"))
    guest.same_pod = True
    yield guest
    guest.stop()


def load(guest, build, **request):
    return guest.load(build, digest=build, parameters=["firmware=a.bin"], with_firmware={"a.bin": build}, **request)


def cut_power_after(guest, step, build):
    stop = f"""import os; from controller.agent import {step.partition(".")[0]}
def stop(*arguments, step={step}):
    step(*arguments); print('{{}}', flush=True); os._exit(9)
{step} = stop"""
    assert load(guest, build, prelude=stop) == {"exit": 9}
    guest.cut_power()
    guest.run("modprobe kt_main")


def running(guest):
    return guest.parameter("build"), guest.parameter("content")


@pytest.mark.parametrize("step", STEPS)
def test_after_one_cut_the_node_has_the_new_build(guest, step):
    assert load(guest, "v1")["reason"] == "Succeeded"
    cut_power_after(guest, step, "v2")
    assert (load(guest, "v2")["message"], running(guest)) == ("Loaded kt_main.", ("v2", "v2"))


def test_after_two_in_a_row_it_has_the_old_build_until_a_retry(guest):
    assert load(guest, "v1")["reason"] == "Succeeded"
    cut_power_after(guest, "removal.remove", "v2")
    cut_power_after(guest, "insertion.insert", "v2")
    report = load(guest, "v2")
    assert report["reason"] == "Barred" and report["message"].endswith("The build before it runs.")
    assert running(guest) == ("v1", "v1")
    guest.history()
    assert (guest.rerun(), guest.history()) == (report, [])
    assert (load(guest, "v1")["message"], guest.history()) == ("Adopted kt_main.", [])
    assert load(guest, "v2", retry="1")["reason"] == "Succeeded" and running(guest) == ("v2", "v2")
    assert guest.unload()["reason"] == "Succeeded" and guest.run("ls -A /var/lib/kmod-operator") == ""
