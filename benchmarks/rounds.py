"""The method that every figure shares: contenders in turn, and the median of the rounds' ratios."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from programs import Failure, allowed_cores, output_of

# The microseconds of one operation, by case.
Times = dict[str, float]
Contender = Callable[[], Times]
# For each case and contender, what the rounds gave.
Figures = dict[str, dict[str, list[float]]]

DISTANCES = ("near", "far")
LEAST_ROUNDS = 3


@dataclass
class Contest:
    """Contenders that time the same cases."""

    contenders: Mapping[str, Contender]
    # The `weft` command, if near rounds are to be told from far ones.
    probe: Path | None = None


@dataclass
class Rounds:
    """Some of the rounds of one case, with the same number of figures for each contender."""

    distance: str
    figures: dict[str, list[float]]

    def ratios(self, ours: str, theirs: str) -> list[float]:
        return sorted(b / a for a, b in zip(self.figures[ours], self.figures[theirs]))

    def speed_up(self, ours: str, theirs: str) -> float:
        return median(self.ratios(ours, theirs))

    def __len__(self) -> int:
        return min(map(len, self.figures.values()))


@dataclass
class Results:
    figures: Figures = field(default_factory=dict)
    # Beside each figure, the distance of the cores if it stayed the same, or else nothing.
    distances: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def fail(self, name: str, error: Exception) -> None:
        why = error.args[0] if isinstance(error, Failure) else "its output is unknown"
        if f"{name}: {why}" not in self.failures:
            self.failures.append(f"{name}: {why}")
            print(name, *error.args, sep=": ", file=sys.stderr, flush=True)

    def rounds(self, case: str, names: Sequence[str]) -> Rounds:
        known = self.figures[case]
        return Rounds("", {name: known[name] for name in names if name in known})

    def by_distance(self, case: str, names: Sequence[str]) -> list[Rounds]:
        """The near rounds and the far ones, and all of them if those are too few to go by."""
        whole, parts = self.rounds(case, names), []
        for distance in DISTANCES if case in self.distances else ():
            seen = enumerate(
                zip(*(self.distances[case][name] for name in whole.figures))
            )
            if same := [number for number, each in seen if set(each) == {distance}]:
                figures = whole.figures.items()
                kept = {
                    name: [each[number] for number in same] for name, each in figures
                }
                parts.append(Rounds(distance, kept))
        enough = min(LEAST_ROUNDS, len(whole))
        return parts if any(len(part) >= enough for part in parts) else [*parts, whole]


def distance_now(contest: Contest, results: Results) -> str:
    if contest.probe is None or len(allowed_cores()) < 2:
        return ""
    try:
        return output_of([contest.probe, "bench", "--distance"]).partition(":")[0]
    except Failure as failure:
        results.fail("near or far", failure)
        return ""


def play(contests: Sequence[Contest], results: Results) -> Iterator[None]:
    """Adds a round to `results` for each item taken. A contender that fails drops out.

    Machines drift, so the contenders take turns, in reverse order every other round.
    """
    orders = [list(contest.contenders) for contest in contests]
    while any(orders):
        for contest, order in zip(contests, orders):
            after = distance_now(contest, results)
            for name in list(order):
                try:
                    times = contest.contenders[name]()
                    if not times or not all(time > 0 for time in times.values()):
                        raise Failure("it gave no figure")
                except (Failure, ValueError, LookupError) as error:
                    results.fail(name, error)
                    order.remove(name)
                    continue
                before, after = after, distance_now(contest, results)
                for case, time in times.items():
                    figures = results.figures.setdefault(case, {})
                    figures.setdefault(name, []).append(float(f"{time:.4g}"))
                    if contest.probe:
                        distances = results.distances.setdefault(case, {})
                        distances.setdefault(name, []).append(after * (before == after))
            order.reverse()
        yield


def report(results: Results) -> None:
    """Prints each contender's time, and the speed-up of the first against each other."""
    print("Times are microseconds. A speed-up above 1 means that the first is faster.")
    row = "{:<36}{:<7}{:>7}  {:<18}{:>12}{:>10}  {}".format
    print(row("", "cores", "rounds", "", "median", "speed-up", "range"))
    for case, figures in results.figures.items():
        first, *others = figures
        for part in results.by_distance(case, list(figures)):
            times = {name: f"{median(each):.3f}" for name, each in part.figures.items()}
            print(
                row(
                    case, part.distance, len(part), first, times[first], "", ""
                ).rstrip()
            )
            for name in others:
                ratios = part.ratios(first, name)
                spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
                print(
                    row("", "", "", name, times[name], f"{median(ratios):.2f}", spread)
                )
    sys.stdout.flush()


def compare(contests: Callable[[], Sequence[Contest]], rounds: int) -> None:
    """What a driver's command line does. It ends the process."""
    results = Results()
    try:
        for _ in zip(range(rounds), play(contests(), results)):
            pass
    except Failure as failure:
        sys.exit("\n".join(failure.args))
    report(results)
    sys.exit(bool(results.failures))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "bin", type=Path, help="the folder of weft and the provider files"
    )
    parser.add_argument("-p", "--provider", default="weft", help="default: weft")
    parser.add_argument("--rounds", type=positive, default=7, help="default: 7")
    return parser
