"""What the drivers share: building, running contenders in turn, and the table of results."""

import argparse
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
DEADLINE_SECONDS = 300

# The microseconds of one operation, by case.
Times = dict[str, float]
Command = Sequence[str | Path]

INTERFACE_SETTINGS = (
    "FI_WEFT_IFACE",
    "FI_TCP_IFACE",
    "FI_NET_IFACE",
    "FI_UDP_IFACE",
    "FI_SOCKETS_IFACE",
    "UCX_NET_DEVICES",
    "OMPI_MCA_oob_tcp_if_include",
    "PMIX_MCA_if_include",
    "PRTE_MCA_if_include",
)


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


def use_build(folder: Path) -> None:
    """Has every later command load Weft from `folder`, and keep to loopback."""
    if not (folder / "libweft_fi.so").exists():
        sys.exit(f"{folder} has no libweft_fi.so")
    os.environ["FI_PROVIDER_PATH"] = str(folder.resolve())
    os.environ.update(dict.fromkeys(INTERFACE_SETTINGS, "lo"))


def output_of(command: Command, variables: Mapping[str, str] | None = None) -> str:
    """Runs a command that must succeed."""
    result = subprocess.run(
        ["timeout", "--foreground", "--kill-after=5", str(DEADLINE_SECONDS), *command],
        env={**os.environ, **(variables or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        words = shlex.join(map(str, command))
        sys.exit(f"{result.stdout}{result.stderr}status {result.returncode}: {words}")
    return result.stdout


def compare(contenders: Mapping[str, Callable[[], Times]], rounds: int) -> None:
    """Prints each contender's times, and the speed-up of the first over each other.

    Machines drift, so the contenders take turns, in reverse order every other round.
    """
    results: dict[str, list[Times]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(results) if number % 2 else results:
            results[name].append(contenders[name]())

    first = next(iter(results))
    print(f"Microseconds in {rounds} rounds. A ratio above 1 means {first} is faster.")
    row = "{:<20}{:<14}{:>11}{:>11}{:>15}{:>15}  {}".format
    titles = ("best", "median", "best/best", "median ratio", "range")
    print(row("", "", *titles))
    for case in results[first][0]:
        ours = [times[case] for times in results[first]]
        for name, all_times in results.items():
            theirs = [times[case] for times in all_times]
            ratios = sorted(b / a for a, b in zip(ours, theirs))
            speed_ups = [
                f"{min(theirs) / min(ours):.2f}",
                f"{median(ratios):.2f}",
                f"{ratios[0]:.2f} to {ratios[-1]:.2f}",
            ]
            times = f"{min(theirs):.3f}", f"{median(theirs):.3f}"
            if name == first:
                print(row(case, name, *times, "", "", "").rstrip())
            else:
                print(row("", name, *times, *speed_ups), flush=True)
