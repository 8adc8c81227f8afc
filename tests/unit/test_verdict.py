"""The verdict's properties, for any ledger."""

from hypothesis import given, settings
from hypothesis import strategies as st

from api.v1alpha1.upgrade import UpgradePolicy
from controller.rollout.verdict import Verdict, judge, untolerated
from controller.stored.ledger import LOSSES, Entry, Ledger

quick = settings(max_examples=200, derandomize=True, database=None, deadline=None)
FAULT, LOSS = st.just("LoadFailed"), st.sampled_from(LOSSES)
NO, YES, EITHER = st.just(False), st.just(True), st.booleans()
tolerances = st.integers(0, 4)


def entries(reason=FAULT | LOSS, **fields):
    """Unless it says otherwise, of nodes that had been given an upgrade, after its canary."""
    plain = {"is_canary": NO, "is_first_install": NO, "was_given": YES, "is_good": NO, "is_repeat": NO}
    fixed = {"node": st.just("n"), "key": st.sampled_from("ab"), "culprits": st.just(("c",)), "message": st.just("")}
    return st.builds(Entry, reason=reason, is_excused=NO, **fixed, **plain | fields)


def some(each):
    return st.lists(each, max_size=7)


anything = entries(is_canary=EITHER, is_first_install=EITHER, was_given=EITHER, is_repeat=EITHER)


def ledger_of(failed):
    return Ledger(failed={(str(uid), entry.key): entry for uid, entry in enumerate(failed)}, fleet=100)


def allowing(tolerated):
    return UpgradePolicy.model_validate({"maxFailures": tolerated})


def verdict_on(failed, tolerated):
    return judge(ledger_of(failed), allowing(tolerated), on_trial=True)


@quick
@given(some(entries()), tolerances)
def test_after_the_canary_faults_alone_roll_back_and_losses_alone_halt(failed, tolerated):
    verdict, losses = verdict_on(failed, tolerated), sum(entry.reason in LOSSES for entry in failed)
    assert bool(verdict.fatal) == (len(failed) - losses > tolerated)
    assert bool(verdict.halt) == (losses > max(tolerated, 1))


@quick
@given(entries(is_canary=YES), some(anything), tolerances)
def test_the_fault_or_loss_of_an_upgrades_canary_fails_it(canary, others, tolerated):
    assert verdict_on([*others, canary], tolerated).fatal


@quick
@given(entries(is_canary=YES, is_first_install=YES), tolerances)
def test_only_a_fault_that_left_its_node_alive_earns_a_first_driver_a_second_canary(canary, tolerated):
    assert list(verdict_on([canary], tolerated).failed_builds) == [canary.key] * (canary.reason in LOSSES)
    assert list(verdict_on([canary, canary], tolerated).failed_builds) == [canary.key]


@quick
@given(st.lists(entries(was_given=NO, is_canary=EITHER, is_first_install=EITHER), min_size=1), tolerances)
def test_a_node_that_is_lost_before_its_load_halts_and_fails_no_build(failed, tolerated):
    verdict = verdict_on(failed, tolerated)
    assert verdict.halt and not verdict.fatal and not verdict.failed_builds


@quick
@given(some(entries(LOSS, is_good=YES, was_given=EITHER)), tolerances)
def test_a_good_build_is_never_halted(failed, tolerated):
    assert verdict_on(failed, tolerated) == Verdict()


@quick
@given(some(anything), anything, tolerances)
def test_more_bad_news_never_lifts_a_verdict(failed, another, tolerated):
    before, after = verdict_on(failed, tolerated), verdict_on([*failed, another], tolerated)
    assert (after.fatal or not before.fatal) and (after.halt or not before.halt)
    assert after.failed_builds.keys() >= before.failed_builds.keys()


@quick
@given(some(entries(LOSS)), tolerances)
def test_deleted_nodes_keep_their_places_just_when_their_losses_have_halted_the_rollout(failed, tolerated):
    kept = untolerated(ledger_of(failed), allowing(tolerated))
    assert len(kept) == (len(failed) if verdict_on(failed, tolerated).halt else 0)


@quick
@given(st.text("ex", max_size=10))
def test_only_three_excuses_in_a_row_stall(endings):
    changed = tuple(f"{ending}{number}" for number, ending in enumerate(endings))
    ledger = Ledger(changed=changed, excused=frozenset(uid for uid in changed if uid.startswith("e")))
    assert bool(judge(ledger, allowing(0), on_trial=True).stall) == ("eee" in endings)
