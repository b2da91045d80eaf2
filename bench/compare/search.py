"""Finds a side's fastest settings, one axis at a time."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sides import Failure, Run, Settings, Side


@dataclass
class Trial:
    settings: Settings
    seconds: float | None  # The median step.
    problem: str = ""


def merged(side: Side, choices: Sequence[Settings]) -> Settings:
    return {name: value for part in (side.fixed, *choices) for name, value in part.items()}


def default_settings(side: Side) -> Settings:
    return merged(side, [axis[0] for axis in side.axes])


def with_cut(settings: Settings, run: Run) -> Settings:
    """Keeps the cut that was timed, since another profile could choose another."""
    cut = run.details["settings"]["split_before"]
    if not cut:
        return settings
    unpredicted = {"no-predict": True} if "no-predict" in settings else {}
    return {**settings, **unpredicted, "split-before": ",".join(cut)}


def is_near(settings: Settings, best: Settings | None) -> bool:
    """Time has one minimum over the micro-batches, so the search only halves or doubles them."""
    counts = [int(each.get("micro-batches", 1)) for each in (settings, best or settings)]
    return max(counts) <= 2 * min(counts)


def search(side: Side, attempt: Callable[[Settings], Run], trials: list[Trial]) -> Settings:
    """Tries each alternative of each axis with the best of the axes before, and logs the trials.

    The axes before the last then get a second turn, since the best number of micro-batches depends
    on the schedule. No settings run twice. Those that fail are passed over; if all do, the last
    Failure is raised.
    """
    if all(len(axis) == 1 for axis in side.axes):
        return default_settings(side)
    turns = [*range(len(side.axes)), *range(len(side.axes) - 1)]
    changes = [(index, alternative) for index in turns for alternative in side.axes[index]]
    choices = [axis[0] for axis in side.axes]
    best: Settings | None = None
    shortest = math.inf
    for index, alternative in changes:
        candidate = [*choices[:index], alternative, *choices[index + 1 :]]
        settings = merged(side, candidate)
        if not is_near(settings, best) or any(trial.settings == settings for trial in trials):
            continue
        try:
            run = attempt(settings)
        except Failure as failure:
            trials.append(Trial(settings, None, str(failure)))
            continue
        seconds = statistics.median(run.seconds)
        trials.append(Trial(settings, seconds))
        if seconds < shortest:
            choices, best, shortest = candidate, with_cut(settings, run), seconds
    if best is None:
        raise Failure(trials[-1].problem)
    return best
