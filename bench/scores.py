"""Speed-ups, from the suites that bench/compare.py records."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple


class Match(NamedTuple):
    """One of our contenders, at the points of a suite where both it and one of its peers have a time."""

    format: str
    name: str
    kernels: str  # such as "sm90 W8A8"
    is_native: bool  # it has the back end of the suite's first; the others are for other GPUs
    peers: list[str]
    points: list[dict[str, Any]]

    @property
    def bits(self) -> str:
        return self.kernels.rpartition(" ")[2]

    def speed_ups(self, tokens: int | None = None) -> list[float]:
        """Over each point's fastest peer."""
        times = (point["us"] for point in self.points if tokens in (None, point["tokens"]))
        return [min(us[peer] for peer in self.peers if peer in us) / us[self.name] for us in times]

    @property
    def speed_up(self) -> float:
        return statistics.geometric_mean(self.speed_ups())

    @property
    def over_floor(self) -> float:
        return statistics.geometric_mean(point["us"][self.name] / point["floor_us"][self.name] for point in self.points)

    @property
    def largest_error(self) -> float:
        return float(max(point["error"][self.name] for point in self.points))


def matches(suites: list[dict[str, Any]]) -> Iterator[Match]:
    for suite in suites:
        backends = {name: {each.split()[0] for each in kernels} for name, kernels in suite["kernels"].items()}
        native = backends.get(next(iter(suite["against"])))
        for name, peers in suite["against"].items():
            points = [point for point in suite["points"] if name in point["us"] and point["us"].keys() & peers]
            if points:
                timed_peers = [peer for peer in peers if any(peer in point["us"] for point in points)]
                kernels = " or ".join(suite["kernels"][name])
                yield Match(suite["format"], name, kernels, backends[name] == native, timed_peers, points)


def gaps(suites: list[dict[str, Any]]) -> Iterator[str]:
    """A sentence for each reason that times are missing."""
    for suite in suites:
        places: dict[tuple[str, str], list[str]] = {}
        for failure in suite["failures"]:
            sizes = "" if failure["tokens"] == suite["tokens"] else f" at {failure['tokens']} tokens"
            places.setdefault((failure["contender"], failure["reason"]), []).append(failure["layer"] + sizes)
        for (contender, reason), layers in places.items():
            yield f"{suite['format']}: {contender} has no time on {', '.join(layers)}: {reason}"
        if left := [name for name in suite["layers"] if all(point["layer"] != name for point in suite["points"])]:
            yield f"{suite['format']}: the run ended before {', '.join(left)}"
