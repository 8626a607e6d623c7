"""The tables of docs/performance.md: what each holds, and how its figures are written."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from machine import Machine, Record
from rounds import Rounds

CASES = {
    "latency": "{} ping-pong",
    "rate": "{} stream",
    "write": "{} writes",
    "read": "{} reads",
    "barrier": "`MPI_Barrier`",
    "allreduce": "`MPI_Allreduce` of {}",
    "alltoall": "`MPI_Alltoall` of {}",
    "list-write": "Writing blocks of {}",
    "list-read": "Reading blocks of {}",
    "local-buffer": "One buffer, within a host",
    "local-blocks": "Blocks, within a host",
    "tcp-buffer": "One buffer, over TCP",
    "tcp-blocks": "Blocks, over TCP",
    "links-one": "One link of 2 Gb/s",
    "links-equal": "Two links of 2 Gb/s",
    "links-unequal": "Links of 1 and 4 Gb/s",
    "links-capped": "4 Gb/s, with each flow capped at 1",
    "ping": "8 B round trip beside a stream on 1 Gb/s",
    "cut-first": "Longest pause when the first of two links is cut",
    "cut-second": "Longest pause when the second is cut",
    "nccl-default": "64 MiB, default channels",
    "nccl-eight": "64 MiB, 8 channels",
    "put-quiet": "{} put and quiet",
    "fetch-add": "{} fetch-and-add",
    "match-posted": "8 B message, behind receives that do not match",
    "match-unexpected": "8 B receive, behind messages that do not match",
    "memory-before": "64 ranks, before an all-to-all of 8 KiB",
    "memory-after": "The same, two seconds after it",
}


def size_of(case: str) -> int:
    size = case.rpartition(":")[2]
    return int(size) if size.isdigit() else 0


def label(case: str) -> str:
    kind, size = case.partition(":")[0], size_of(case)
    if kind not in CASES:
        text = re.sub(r"fi_\w+|\*msg", r"`\g<0>`", case)
        return text[0].upper() + text[1:]
    units = {1 << 20: "MiB", 1 << 10: "KiB", 1: "B"}
    unit = next(unit for unit in units if size % unit == 0)
    return CASES[kind].format(f"{size // unit:,} {units[unit]}")


def digits(value: float) -> str:
    """Three significant digits, or two below 1."""
    decimals = (2 if value >= 1 else 1) - math.floor(math.log10(value))
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def duration(microseconds: float) -> str:
    if microseconds >= 10_000:
        return f"{digits(microseconds / 1e3)} ms"
    return f"{digits(microseconds)} µs"


def figure(case: str, microseconds: float) -> str:
    kind, size = case.partition(":")[0], size_of(case)
    if size < 4096 or kind in ("latency", "alltoall"):
        return duration(microseconds)
    speed = size / microseconds / 1e3
    if kind.startswith("links"):
        return f"{digits(8 * speed)} Gb/s"
    if kind in ("rate", "write", "read"):
        return f"{duration(microseconds)}, {digits(speed)} GB/s"
    return f"{digits(speed)} GB/s"


def is_loss(speed_up: float) -> bool:
    return round(speed_up, 2) < 1


def ratio(speed_up: float) -> str:
    return f"{speed_up:.2f}×" if speed_up < 10 else f"{digits(speed_up)}×"


def markdown(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


@dataclass(frozen=True)
class Comparison:
    """One contender's figures, and its speed-up against each of the others."""

    groups: str
    ours: str
    title: str
    # What to call each of the others.
    others: dict[str, str] = field(default_factory=dict)

    def parts(self, record: Record, case: str) -> list[Rounds]:
        return record.by_distance(case, [self.ours, *self.others])

    def row(self, case: str, part: Rounds) -> list[str]:
        def cell(other: str) -> str:
            if other not in part.figures:
                return "–"
            speed_up = part.speed_up(self.ours, other)
            text = (
                f"**{ratio(speed_up)}, slower**"
                if is_loss(speed_up)
                else ratio(speed_up)
            )
            return f"{text} ({figure(case, median(part.figures[other]))})"

        name = label(case) + f", {part.distance} cores" * bool(part.distance)
        own = figure(case, median(part.figures[self.ours]))
        return [name, own, *map(cell, self.others), str(len(part))]

    def of(self, machine: Machine) -> str | None:
        records = filter(None, map(machine.groups.get, self.groups.split()))
        rows = [
            self.row(case, part)
            for record in records
            for case, figures in record.figures.items()
            if self.ours in figures
            for part in self.parts(record, case)
        ]
        titles = [f"Speed-up against {name}" for name in self.others.values()]
        titles = [f"On the {machine.name}", self.title, *titles, "Rounds"]
        return markdown(titles, rows) if rows else None


@dataclass(frozen=True)
class Counts:
    """Whole numbers that are not compared."""

    groups: str
    columns: dict[str, str]

    def of(self, machine: Machine) -> str | None:
        def row(case: str, figures: dict[str, list[float]]) -> list[str]:
            counts = map(figures.get, self.columns)
            return [
                label(case),
                *(f"{each[0]:,.0f}" if each else "–" for each in counts),
            ]

        figures = machine.groups.get(self.groups, Record()).figures
        rows = [row(*item) for item in figures.items()]
        titles = [f"On the {machine.name}", *self.columns.values()]
        return markdown(titles, rows) if rows else None


@dataclass(frozen=True)
class Checked:
    """The sizes at which libfabric's programs found every byte right."""

    groups: str
    memory: str

    def of(self, machine: Machine) -> str | None:
        sizes: dict[tuple[str, str], list[str]] = {}
        for case, figures in machine.groups.get(self.groups, Record()).figures.items():
            providers = ", ".join(f"`{name}`" for name in figures)
            key = CASES[case.partition(":")[0]].format(self.memory), providers
            sizes.setdefault(key, []).append(f"{size_of(case):,}")
        rows = [[*key, "; ".join(each)] for key, each in sizes.items()]
        titles = [
            f"On the {machine.name}",
            "Providers",
            "Sizes in bytes that arrived right",
        ]
        return markdown(titles, rows) if rows else None


SHM, TCP = {"shm": "libfabric's `shm`"}, {"tcp": "libfabric's `tcp`"}
UCX, MPI = {"ucx": "UCX"}, {"ob1": "Open MPI's `ob1`", "ucx": "UCX"}
ENGINES = {"nixl": "NIXL", "mooncake": "Mooncake"}
PLAIN = {"weft": "plain endpoints"}

# By the name in the page's marker.
TABLES: dict[str, Comparison | Counts | Checked] = {
    "shm": Comparison("shm-short shm-long", "weft", "`weft`", SHM | UCX),
    "shm-rma": Comparison("shm-rma", "weft", "`weft`", SHM),
    "connected": Comparison(
        "connected", "msg", "MSG endpoints", {"rdm": "RDM endpoints"}
    ),
    "tcp": Comparison("tcp", "weft_tcp", "`weft_tcp`", TCP),
    "tcp-threads": Comparison("tcp-threads", "threads", "Four threads", TCP),
    "tcp-encrypted": Comparison(
        "tcp-encrypted",
        "encrypted",
        "Encrypted",
        {"weft_tcp": "no encryption", "cipher": "OpenSSL's cipher alone"},
    ),
    "tcp-encrypted-threads": Comparison(
        "tcp-threads", "encrypted threads", "Encrypted, with four threads", TCP
    ),
    "shaped-links": Comparison("shaped-links", "weft_tcp", "`weft_tcp`", TCP),
    "udp": Comparison(
        "udp", "weft_efa", "`weft_efa`", {"rxd": "libfabric's `udp;ofi_rxd`"}
    ),
    "gpu-messages": Comparison("gpu-messages", "weft", "`weft`", SHM | UCX),
    "gpu-rma": Comparison("gpu-rma", "weft", "`weft`", SHM | {"ucx": "UCX's put"}),
    "gpu-blocks": Comparison(
        "gpu-blocks", "weft cuda", "`weft`, GPU memory", {"weft host": "host memory"}
    ),
    "gpu-blocks-tcp": Comparison(
        "gpu-blocks",
        "weft_tcp cuda",
        "`weft_tcp`, GPU memory",
        {"weft_tcp host": "host memory"},
    ),
    "gpu-pytorch": Comparison(
        "gpu-blocks", "PyTorch", "PyTorch", {"weft cuda": "Rust"}
    ),
    "nccl": Comparison(
        "gpu-nccl", "weft", "`weft`", TCP | {"sockets": "NCCL's sockets"}
    ),
    "mpi-pair": Comparison("mpi-pair", "weft", "`weft`, 2 ranks", MPI),
    "mpi-collectives": Comparison("mpi-collectives", "weft", "`weft`, 16 ranks", MPI),
    "mpi-scalable": Comparison(
        "mpi-pair mpi-collectives", "scalable", "Scalable", PLAIN
    ),
    "openshmem": Comparison("openshmem", "weft", "`weft`", SHM),
    "rust": Comparison("languages", "Rust", "Rust", {"C": "C"}),
    "python": Comparison("languages", "Python", "Python", {"C": "C"}),
    "engines": Comparison("engines", "weft", "Weft, host memory", ENGINES),
    "gpu-engines": Comparison("gpu-engines", "weft", "Weft, GPU memory", ENGINES),
    "threads": Comparison("threads", "heavy", "Four threads", {"light": "one thread"}),
    "queues": Comparison(
        "queues", "heavy", "100,000 waiting", {"light": "300 waiting"}
    ),
    "idle-peers": Comparison("idle-peers", "heavy", "64 idle peers", {"light": "none"}),
    "memory": Counts("memory", {"weft": "MiB in use"}),
    "instructions": Counts(
        "instructions",
        {
            "domain-host": "`FI_THREAD_DOMAIN`",
            "safe-host": "`FI_THREAD_SAFE`",
            "safe-hmem": "The same with `FI_HMEM`",
            "safe-msg": "MSG endpoints",
        },
    ),
    "host-checked": Checked("host-checked", "Host"),
    "gpu-checked": Checked("gpu-checked", "GPU"),
}
