"""In any state that the simulation reaches, status, nodes and explain agree with each other and with the hosts.

`python -m tests.unit.test_commands_agree FIRST_SEED COUNT` checks more histories.
"""

import sys
from collections import Counter
from dataclasses import replace

import pytest
from rich.console import Console

from controller.cli import explain, live
from controller.cli.liveness import Liveness
from controller.cli.node_report import reports
from controller.cli.status import shown_of
from controller.cli.status_text import condition, text_of
from controller.snapshot.clock import Clock
from controller.snapshot.heartbeats import after_reading
from controller.snapshot.workload_reader import Reading
from tests.simulation import operator
from tests.simulation.cases import fleet, phases, run, run_until, settled, spec
from tests.simulation.history import play
from tests.simulation.host import FROM_HOST, KERNELS
from tests.simulation.oracle import Oracle

# Pairs that share a fleet, since its first install takes most of the time. They include a stack and a Driver operand.
SEEDS = (5, 6, 20, 21, 65, 66, 135, 136, 160, 164)


def read_as_a_command(world, statuses):
    """A command finds what the API server holds, and nothing that the operator only remembers."""
    was_rough, world.rough = world.rough, False
    kept = {name: getattr(world.operator, name) for name in ("caches", "read_at")}
    world.operator.caches, world.operator.read_at = {}, dict(kept["read_at"])
    snapshot = world.operator.snapshot()
    vars(world.operator).update(kept)
    world.rough = was_rough
    # The Lease tells since when the operator has run.
    pods, since = snapshot.workloads, world.operator.started
    snapshot.workloads, snapshot.heartbeats, snapshot.in_use, snapshot.refusals = {}, {}, {}, {}
    snapshot.policies = {name: replace(each, status=statuses[name]) for name, each in snapshot.policies.items()}

    def read_workloads(nodes):
        return Reading({name: pods[name] for name in nodes}, {})

    return snapshot, live.plan_snapshot(snapshot, Clock(world.now, since, since), read_workloads)


def check_status(shown, rows):
    """Against the rows of `nodes`."""
    status, console = shown.policy.status, Console(markup=False, soft_wrap=True, width=200)
    if summary := status.get("kernelModule"):
        counted = Counter()
        for problem in summary["problems"]:
            counted[problem["reason"]] += problem["count"]
        assert counted == Counter(row.problem.reason for row in rows if row.problem)
        running = Counter((row.kernel, row.running_image) for row in rows if row.running_image)
        for kernel in summary["kernels"]:
            assert all(each["nodes"] <= running[kernel["kernel"], each["image"]] for each in kernel.get("running", ()))
            wanted = {row.wanted_image for row in rows if row.kernel == kernel["kernel"]}
            assert wanted <= {"", kernel.get("image")}
    if shown.is_ready:
        assert [row for row in rows if row.phase not in ("Serving", "Unmanaged") and row.wanted_image] == []
        assert all(row.running_image == row.wanted_image for row in rows if row.wanted_image)
    with console.capture() as capture:
        console.print(*text_of(shown), sep="\n")
    for cause in shown.causes:
        assert cause.reason and cause.message in capture.get()
    assert ("Being deleted" in capture.get()) == shown.policy.deleting
    if stalled := condition(shown.policy, "Stalled"):
        assert capture.get().count(f"Next: {shown.next_steps[stalled['reason']]}") >= 1


def check_explain(account, row, shown):
    """Against the node's row in `nodes`, and the policy's status."""
    phase, lines = account["phase"], [line.plain for line in explain.lines_of(account)]
    assert ("Queued" if phase["queued"] else phase["name"], phase["next"]) == (row.phase, row.why)
    assert (account["runningImage"] or "", account["wantedImage"] or "") == (row.running_image, row.wanted_image)
    own = [each for each in account["problems"] if each["scope"] == "node"]
    if row.problem:
        assert own[0]["reason"] == row.problem.reason and row.problem.message in own[0]["message"]
        assert own[0]["next"] == row.next_step
    once = [line for line in lines if not line.startswith(("    Next:", "  ok agent", "  NO agent"))]
    assert len(set(once)) == len(once)
    for step in (step for step in account["steps"] if step["step"] == "driver"):
        assert (" loaded by " in step["detail"] or step["detail"].startswith("is loaded")) == bool(row.running_image)
    stalled = condition(shown.policy, "Stalled")
    if stalled and row.phase == "Queued":
        assert row.problem or stalled["reason"] in [each["reason"] for each in account["problems"]]
    if shown.is_ready:
        assert [each for each in account["problems"] if each["scope"] == "policy"] == []
        assert not explain.is_wrong(account) or row.problem or not row.wanted_image


def check_host(world, row):
    """The image that is said to run is in the host's kernel, wherever a probe has had the time to tell."""
    host = world.hosts[row.node]
    assert row.kernel == host.node.kernel
    if not host.node.up:
        assert not row.running_image
    elif row.running_image and host.is_alive and world.kmm.running and world.oracle._can_be_told(host):
        loaded = {"(host modules)" if each.image == FROM_HOST else each.image for each in host.modules.values()}
        assert row.running_image in loaded or world.oracle.records[host].moved_by_admin


def check_commands(world):
    """Returns the phases that it saw."""
    statuses = {name: world.operator.status(name) for name in world.policies}
    snapshot, plans = read_as_a_command(world, statuses)
    rows = reports(snapshot.nodes, plans)
    assert {row.node for row in rows} == world.hosts.keys()
    for plan in plans:
        if not plan.result:
            continue
        its_rows = [row for row in rows if row.policy == plan.policy.name]
        shown = shown_of(plan.policy, Liveness(True), plans)
        check_status(shown, its_rows)
        assert not shown_of(plan.policy, Liveness(None), plans).stale
        for row in its_rows:
            check_host(world, row)
            is_selected = plan.policy.spec.selector.items() <= world.hosts[row.node].node.labels.items()
            assert is_selected or row.why != "nothing on it is to change"
            check_explain(explain.account(plan, snapshot.nodes[row.node]), row, shown)
    return {row.phase for row in rows}


def situation(world):
    """A rough outline of the world. The commands are asked once for each, as that costs as much as a few passes."""
    hosts = [
        (host.node.up, sorted(state.phase.name for state in host.node.states.values())) for host in world.hosts.values()
    ]
    policies = [(each.generation, each.deleting, world.operator.blocked(name)) for name, each in world.policies.items()]
    return str((sorted(hosts), policies))


def check_history(seed, monkeypatch):
    """Asks the commands after passes in which the operator saw the world as it is, and had nothing to write."""
    met, seen, after_pass = set(), set(), Oracle.after_pass

    def and_then_ask(oracle, *, with_status):
        after_pass(oracle, with_status=with_status)
        if with_status and (outline := situation(oracle.world)) not in seen:
            seen.add(outline)
            met.update(check_commands(oracle.world))

    with monkeypatch.context() as patch:
        patch.setattr(Oracle, "after_pass", and_then_ask)
        play(seed)
    return met


def test_status_nodes_and_explain_agree_with_each_other_and_with_the_hosts(monkeypatch):
    met = set().union(*(check_history(seed, monkeypatch) for seed in SEEDS))
    assert met >= {"Unmanaged", "Queued", "Draining", "Soaking", "Serving"}


def test_a_silent_node_that_only_the_operator_can_see_is_told_by_all_three(monkeypatch):
    world, hosts = settled(spec("1"), 2, kernels=KERNELS[:1])
    world.set_spec(spec("2"))
    run_until(world, lambda: "Soaking" in phases(hosts))
    monkeypatch.setattr(operator, "after_reading", lambda before, renewal, at: after_reading(before, 1.0, at))
    for _ in range(10):
        # This world has a pass when a Lease changes, and these never seem to.
        world.changed = True
        world.run(30)
    assert world.operator.blocked("p") == "NodeSilent"
    check_commands(world)
    snapshot, plans = read_as_a_command(world, {"p": world.operator.status()})
    assert all("NodeSilent" in row.why for row in reports(snapshot.nodes, plans))


def told(world, name):
    """The text of `status` for that policy, and the WHY of each of its nodes."""
    snapshot, plans = read_as_a_command(world, {each: world.operator.status(each) for each in world.policies})
    console = Console(markup=False, soft_wrap=True, width=200)
    with console.capture() as capture:
        console.print(*text_of(shown_of(snapshot.policies[name], Liveness(True), plans)), sep="\n")
    return capture.get(), [row.why for row in reports(snapshot.nodes, plans, name)]


def test_a_node_in_its_grace_period_is_said_to_be_leaving():
    world, hosts = settled(spec("1") | {"nodeSelector": {"pool": "a"}}, 2)
    world.relabel(hosts[0], {"pool": "b"})
    assert run(world, 10) == {"Ready": "Ready"}
    status, (leaving, staying) = told(world, "p")
    assert "will leave: 1. Among them: n0." in status and "leaveGracePeriod" in leaving and "nothing" in staying


def test_a_dependent_counts_the_nodes_that_the_rollout_beneath_has_yet_to_reload():
    world, _ = fleet(3, KERNELS[:1])
    world.set_spec(spec("1", plugin=None, moduleName="ice"), "nic")
    world.set_spec(spec("1") | {"dependsOn": ["nic"]})
    run(world, 3000)
    world.set_spec(spec("2", plugin=None, moduleName="ice"), "nic")
    run(world, 50)
    status, (_, *waiting) = told(world, "p")
    assert "Nodes waiting: 2." in status and "Time left: unknown" in status and status.count("n0: ") == 1
    assert waiting == ["it is reloaded when policy nic changes its driver here"] * 2


def test_status_shows_no_driver_as_wanted_by_a_policy_that_is_being_deleted():
    world, hosts = settled(spec("1"), 2)
    hosts[0].busy = hosts[1].busy = True
    world.delete_policy()
    run(world, 60)
    status, _ = told(world, "p")
    assert status.startswith("p: Being deleted") and not any(each in status for each in ("no mapping", "updated"))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for number in range(first, first + count):
        print(number, flush=True)
        check_history(number, pytest.MonkeyPatch())
