"""Fills the marked parts of docs/performance.md, and leaves its prose as it is."""

import re
from collections.abc import Sequence

from groups import GROUPS
from machine import Machine, Record
from plots import PLOTS
from programs import Failure
from tables import TABLES, markdown

NAME = "performance.md"
MARKED = re.compile(r"(<!-- figures: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
NOTHING = "No machine has measured this."


def machines_table(machines: Sequence[Machine]) -> str:
    def row(machine: Machine) -> list[str]:
        records = [record for record in machine.groups.values() if record.figures]
        hardware = [f"{machine.cores} cores of {machine.processor}", machine.gpu]
        software = [machine.kernel, *map(" ".join, machine.versions.items())]
        runs = sorted({f"{record.build} on {record.date}" for record in records})
        return [
            machine.name,
            "; ".join(filter(None, hardware)),
            ", ".join(software),
            "; ".join(runs),
        ]

    return markdown(
        ["Machine", "Hardware", "Software", "Weft's build"], list(map(row, machines))
    )


def left_out_table(machines: Sequence[Machine]) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for machine in machines:
        for name in GROUPS:
            record = machine.groups.get(name, Record(left_out="it was not run there"))
            for reason in filter(None, [record.left_out, *record.failures]):
                groups.setdefault((machine.name, reason), []).append(f"`{name}`")
    rows = [[name, ", ".join(each), reason] for (name, reason), each in groups.items()]
    return (
        markdown(["Machine", "Groups", "Why"], rows)
        if rows
        else "Nothing was left out."
    )


def files(prose: str, machines: Sequence[Machine]) -> dict[str, str]:
    """The page and its plots, by file name."""
    overviews = {"machines": machines_table, "left-out": left_out_table}
    marked = {name for _, names, _ in MARKED.findall(prose) for name in names.split()}
    if odd := marked ^ {*TABLES, *overviews}:
        raise Failure(f"{NAME} and tables.py differ in {', '.join(sorted(odd))}")

    def tables(name: str) -> list[str | None]:
        if name in overviews:
            return [overviews[name](machines)] if machines else []
        return [TABLES[name].of(machine) for machine in machines]

    def fill(match: re.Match[str]) -> str:
        found = [table for name in match[2].split() for table in tables(name) if table]
        return "\n".join([match[1], "\n\n".join(found) or NOTHING, "", match[3]])

    plots = {name: plot.svg(machines) for name, plot in PLOTS.items()}
    return {NAME: MARKED.sub(fill, prose), **plots}
