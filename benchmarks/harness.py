"""Timing contestants in turn, so that the machine's noise falls on all alike."""

import statistics
import time
from dataclasses import dataclass, field

OURS = "sparknorm"


@dataclass
class Result:
    """Seconds for each contestant and round. `targets` has the speed-up wanted over each peer."""

    work: str
    seconds: dict[str, list[float]]
    targets: dict[str, float]
    limit: str | None = None
    notes: list[str] = field(default_factory=list)

    def median(self, name):
        return statistics.median(self.seconds[name])

    def spread(self, name):
        """Half the interquartile range, as a share of the median."""
        low, _, high = statistics.quantiles(self.seconds[name], method="inclusive")
        return (high - low) / 2 / self.median(name)

    def ratio(self, name):
        """The median, over the rounds, of that contestant's time over ours."""
        pairs = zip(self.seconds[name], self.seconds[OURS], strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)


def interleaved(contestants, rounds, warmups=1, pause=0.0):
    """Seconds by name. Each round starts with another contestant.

    A `pause` lets the thread pool of one contestant stop spinning before the next is timed.
    """
    seconds = {name: [] for name in contestants}
    names = list(contestants)
    for index in range(warmups + rounds):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            if pause:
                time.sleep(pause)
                contestants[name]()
            started = time.perf_counter()
            contestants[name]()
            if index >= warmups:
                seconds[name].append(time.perf_counter() - started)
    return seconds
