"""A node that we have emptied looks idle, and an autoscaler removes idle nodes."""

from tests.promise.harsh_fleet import DO_NOT_REMOVE, UNTOUCHED, UPGRADED

MARK = {"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}


class Autoscaler:
    """Gives each node a job, and removes a node whose job is evicted.

    A finalizer keeps the job until the autoscaler has decided, so that it is never too late however busy the lab is.
    """

    def __init__(self, fleet, *, heeds_annotations):
        self.fleet, self.heeds_annotations, self.removed = fleet, heeds_annotations, []
        slow = {"finalizers": ["example.com/autoscaler"]}
        self.jobs = {node.name: fleet.workload(node, metadata=slow) for node in fleet.machines}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for job in self.jobs.values():
            self._release(job)

    def _release(self, job):
        self.fleet.client.patch(job, {"metadata": {"finalizers": None}})

    def scan(self):
        """Returns the names of all the nodes that it has removed."""
        fleet = self.fleet
        for node in fleet.machines:
            if node.name in self.jobs and fleet.evicted(self.jobs[node.name]):
                if not (self.heeds_annotations and fleet.do_not_remove(node) == DO_NOT_REMOVE):
                    fleet.patch_node(node, taints=[*fleet.node(node)["spec"].get("taints", ()), MARK])
                    fleet.kubelet.set_up(node.name, False)
                    # A real one also waits between its mark and the deletion.
                    fleet.settle()
                    fleet.kubelet.remove(node.name)
                    self.removed.append(node.name)
                self._release(self.jobs.pop(node.name))
        return self.removed


def test_an_autoscaler_leaves_the_node_that_we_emptied(fleet):
    fleet.start(2)
    with Autoscaler(fleet, heeds_annotations=True) as autoscaler:
        fleet.upgrade("v2")
        fleet.wait(lambda: autoscaler.scan() or len(fleet.reached("v2")) == 2, "the rollout")
    assert (autoscaler.removed, fleet.journals()) == ([], [UPGRADED] * 2)
    fleet.wait_ready()


def test_an_autoscaler_that_ignores_the_annotations_gets_three_nodes_and_an_alarm(fleet):
    *_, spared = fleet.start(4)
    with Autoscaler(fleet, heeds_annotations=False) as autoscaler:
        job = autoscaler.jobs[spared.name]
        fleet.upgrade("v2")
        fleet.play_out("NodesKeepGoing", harm=lambda: len(autoscaler.scan()) > 3)
        assert (len(autoscaler.removed), fleet.evicted(job), fleet.journals()[-1]) == (3, [], UNTOUCHED)
        fleet.assert_stalled("NodesKeepGoing", autoscaler.removed[-1])


def test_a_node_asks_to_stay_while_it_changes_and_only_our_annotations_come_off(fleet):
    first, second = fleet.start(2)
    theirs = {"karpenter.sh/do-not-disrupt": "true"}
    fleet.patch_node(second, annotations=theirs)
    fleet.workload(first), fleet.workload(second)
    budget = fleet.protect_workloads()
    fleet.upgrade("v2")
    fleet.wait(lambda: fleet.taints(first), "the first drain")
    assert (fleet.do_not_remove(first), fleet.do_not_remove(second)) == (DO_NOT_REMOVE, theirs)

    fleet.client.delete(budget)
    fleet.wait_in_service(second, "v2")
    assert (fleet.do_not_remove(first), fleet.do_not_remove(second)) == ({}, DO_NOT_REMOVE), "the second soaks"
    fleet.wait_ready()
    fleet.wait(lambda: fleet.do_not_remove(second) != DO_NOT_REMOVE, "ours to come off")
    assert fleet.do_not_remove(second) == theirs
