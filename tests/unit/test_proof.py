"""The pace at which a lost driver is mended, and the spellings that KMM is given."""

from itertools import pairwise

import pytest

from api import kinds
from controller.loaders.kmm import module
from controller.loaders.kmm.spelling import as_written, in_every_spelling, lacks_a_spelling
from controller.snapshot.pod import UNREADABLE, Report
from tests.simulation import agent, kernel
from tests.simulation.cases import NAMES, fleet, phases, run, run_until, settled, spec, tags


@pytest.mark.parametrize(
    ("written", "listed"),
    [
        (["xe"], ["xe"]),
        (["a_b", "c"], ["a_b", "a-b", "c"]),
        (["a-b_c"], ["a-b_c", "a_b_c", "a_b-c", "a-b-c"]),
        (["a_b-c_d_e"], ["a_b-c_d_e", "a_b_c_d_e", "a-b-c-d-e"]),
    ],
)
def test_each_spelling_is_listed_and_read_back(written, listed):
    assert in_every_spelling(written) == in_every_spelling(listed) == listed
    assert as_written(listed) == as_written(written) == written
    assert (lacks_a_spelling(written), lacks_a_spelling(listed)) == (written != listed, False)


def test_a_version_that_runs_with_one_spelling_keeps_it_through_a_rollback(monkeypatch):
    def listed():
        return module.container_of(world.objects[kinds.MODULE][NAMES.module])["inTreeModulesToRemove"]

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(module, "with_every_spelling", lambda section: section)
        world, hosts = settled(spec("1", "KMM", inTreeModulesToRemove=["a_b"]), size=3, kernels=["6.8.0-a"])
    world.operator.restart()
    run(world)
    assert listed() == ["xe", "a_b"]

    world.set_spec(spec("broken", "KMM", inTreeModulesToRemove=["a_b"]))
    run_until(world, lambda: listed() == ["xe", "a_b", "a-b"])
    assert run(world)["Stalled"] == "LoadFailed"
    assert listed() == ["xe", "a_b"] and [host.unloads for host in hosts] == [1, 0, 0]


def lives_of_loader_pods(world, host, spoil):
    """Seconds from each pod to the next, while each is spoiled as soon as its agent has run."""
    born, end = {}, world.now + 1500
    while world.now < end:
        world.run(1)
        for process in host.processes.values():
            if process.pod.role == "loader" and process.pod.report and process.pod.uid not in born:
                born[process.pod.uid] = process.pod.created
                spoil(process)
    return [later - earlier for earlier, later in pairwise(born.values())]


def test_a_probe_that_keeps_failing_has_its_pod_replaced_ever_less_often():
    world, (host,) = settled(spec("1"), size=1)
    lives = lives_of_loader_pods(world, host, lambda _: kernel.lose(world, host, "xe"))[1:]
    assert lives == sorted(lives) and lives[0] < 40 and 300 < lives[-1] < 330 and len(lives) < 10


def test_a_report_that_is_never_readable_has_its_pod_replaced_ever_less_often(monkeypatch):

    world, (host,) = fleet(1)

    def garbled(*report):
        return Report("", UNREADABLE, "") if host.image() else Report(*report)

    monkeypatch.setattr(agent, "Report", garbled)
    world.set_spec(spec("1", upgradePolicy={"loadTimeout": "1h"}))
    lives = lives_of_loader_pods(world, host, lambda each: None)
    assert lives == sorted(lives) and lives[0] < 20 and 300 <= lives[-1] < 330 and len(lives) < 12


def test_an_edit_that_comes_while_the_in_tree_driver_is_restored_gets_its_image_checked():
    world, (host,) = fleet(1)
    world.set_spec(spec("reboots", "KMM"))
    run_until(world, lambda: phases([host]) == ["Restoring"])
    world.set_spec(spec("1", "KMM"))
    assert run(world) == {"Ready": "Ready"} and tags([host]) == ["1"]
