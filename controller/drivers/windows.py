"""Maintenance windows: whether one is open, and when that next changes."""

import math
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from api.v1alpha1.common import seconds
from api.v1alpha1.upgrade import Window
from controller.snapshot.problem import Problem


class Opening(NamedTuple):
    """Whether a maintenance window is open now. With no windows, one always is."""

    is_open: bool = True
    # When the next window opens, or the first of the open ones closes.
    until: float = math.inf
    fault: Problem | None = None


@lru_cache(maxsize=256)
def _first_start(schedule: str, time_zone: str, after_minute: int) -> float:
    """When the schedule next comes after that minute.

    As in Debian's cron, a time that daylight saving skips comes just after the jump, and one that it repeats comes
    once.
    """
    return next(CronSim(schedule, datetime.fromtimestamp(after_minute * 60, ZoneInfo(time_zone)))).timestamp()


def fault_in(window: Window, now: float) -> str:
    """What is wrong with the window's schedule or time zone. Empty if nothing is."""
    try:
        _first_start(window.schedule, window.time_zone, int(now // 60))
    except CronSimError as error:
        return f"{window.schedule!r} is not a cron schedule: {error}."
    except StopIteration:
        return f"The schedule {window.schedule!r} never comes."
    except (LookupError, ValueError, OSError):
        return f"{window.time_zone!r} is not a time zone; name one such as Europe/Berlin."
    return ""


def _unfinished_start(window: Window, now: float) -> float:
    """The start of the window that is open now, or else of the next. Its duration is real time, whatever clocks do."""
    length = seconds(window.duration)
    start = _first_start(window.schedule, window.time_zone, int((now - length) // 60))
    return start if start + length > now else _first_start(window.schedule, window.time_zone, int(start // 60))


def opening(windows: Sequence[Window], now: float) -> Opening:
    for index, window in enumerate(windows):
        if fault := fault_in(window, now):
            return Opening(False, fault=Problem("BadWindow", f"upgradePolicy.windows[{index}]: {fault}"))
    spans = [(start := _unfinished_start(window, now), start + seconds(window.duration)) for window in windows]
    if open_until := [end for start, end in spans if start <= now]:
        return Opening(True, min(open_until))
    return Opening(False, min(spans)[0]) if spans else Opening()
