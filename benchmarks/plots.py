"""The plots: bars of speed-ups, drawn from the same rounds as the tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import product
from statistics import median

from machine import Machine, Record
from tables import TABLES, Comparison, is_loss, label, ratio

WIDTH, MARGIN, LEFT, RIGHT, PITCH = 780, 20, 330, 670, 23

# The plot has a background of its own, so it can be read whatever the page's is.
STYLE = """<style>
text { fill: #1f2328 } .faint { fill: #59636e } .page { fill: #fff; stroke: #d1d9e0 }
.grid { stroke: #e4e8ec } .level { stroke: #59636e } .win { fill: #2f74c8 } .loss { fill: #c8551b }
@media (prefers-color-scheme: dark) {
text { fill: #f0f6fc } .faint { fill: #a5aeb8 } .page { fill: #0d1117; stroke: #3d444d }
.grid { stroke: #262c36 } .level { stroke: #a5aeb8 } .win { fill: #58a6ff } .loss { fill: #f0883e }
}
</style>"""


@dataclass(frozen=True)
class Bar:
    table: str
    case: str
    other: str
    # By default, the case's name in the table.
    text: str = ""

    def on(self, machines: Sequence[Machine]) -> tuple[str, str, float] | None:
        """Its text, the first machine that has measured it, and the speed-up there.

        Of near and far rounds, it takes those of which there are more.
        """
        table = TABLES[self.table]
        assert isinstance(table, Comparison)
        for machine, group in product(machines, table.groups.split()):
            record = machine.groups.get(group, Record())
            if {table.ours, self.other} <= set(record.figures.get(self.case, ())):
                part = max(table.parts(record, self.case), key=len)
                speed_up = median(part.ratios(table.ours, self.other))
                words = self.text or label(self.case).replace("`", "")
                return words, machine.name, speed_up
        return None


@dataclass(frozen=True)
class Plot:
    title: str
    sections: dict[str, Sequence[Bar]]

    def svg(self, machines: Sequence[Machine]) -> str:
        sections = [
            (heading, bars)
            for heading, wanted in self.sections.items()
            if (bars := [bar for each in wanted if (bar := each.on(machines))])
        ]
        powers = [math.log2(value) for _, bars in sections for *_, value in bars]
        low, high = math.floor(min([-1, *powers])), math.ceil(max([2, *powers]))

        def x(power: float) -> float:
            return round(LEFT + (RIGHT - LEFT) * (power - low) / (high - low), 1)

        def text(at: float, y: float, words: str, attributes: str = "") -> str:
            return f'<text x="{at}" y="{y}" {attributes}>{escape(words)}</text>'

        explanation = (
            "How many times as fast as the alternative. Bars to the left are losses."
        )
        parts = [
            text(MARGIN, 32, self.title, 'font-size="18" font-weight="bold"'),
            text(
                MARGIN,
                53,
                explanation if sections else "Not measured.",
                'class="faint"',
            ),
        ]
        y = 62
        for heading, bars in sections:
            y += 26
            parts.append(text(MARGIN, y, heading, 'font-weight="bold"'))
            y += 7
            for power in range(low, high + 1):
                line = f"M{x(power)} {y}v{PITCH * len(bars)}"
                parts.append(
                    f'<path class="{"grid" if power else "level"}" d="{line}"/>'
                )
            for words, name, value in bars:
                start, end = sorted((x(0), x(math.log2(value))))
                kind = "loss" if is_loss(value) else "win"
                outline = f"M{start} {y + 4}H{max(end, start + 1)}v15H{start}z"
                parts.append(text(MARGIN + 12, y + 16, words))
                parts.append(f'<path class="{kind}" d="{outline}"/>')
                parts.append(
                    text(end + 6, y + 16, ratio(value) + ", slower" * is_loss(value))
                )
                at_right = 'class="faint" text-anchor="end"'
                parts.append(text(WIDTH - MARGIN, y + 16, name, at_right))
                y += PITCH
        for power in range(low, high + 1) if sections else ():
            tick = f"{2**power:g}×" if power else "same"
            parts.append(
                text(x(power), y + 18, tick, 'class="faint" text-anchor="middle"')
            )

        height = y + 32
        size = f'viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" height="{height}"'
        head = [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
            f"<title>{escape(self.title)}</title>",
            STYLE,
            f'<rect class="page" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
        ]
        return "\n".join([*head, *parts, "</svg>\n"])


def messages(table: str, other: str) -> list[Bar]:
    return [
        Bar(table, "latency:8", other, "Latency of 8-byte messages"),
        Bar(table, "rate:8", other, "Rate of 8-byte messages"),
        Bar(table, "latency:16384", other, "Latency of 16 KiB messages"),
        Bar(table, "rate:65536", other, "Bandwidth of 64 KiB messages"),
        Bar(table, "rate:1048576", other, "Bandwidth of 1 MiB messages"),
    ]


def ping_pongs(other: str) -> list[Bar]:
    sizes = [8, *(size << 10 for size in (4, 8, 16, 24, 64, 1024))]
    return [Bar("shm", f"latency:{size}", other) for size in sizes]


PLOTS = {
    "headline.svg": Plot(
        "How fast is Weft?",
        {
            "Within a host, against libfabric's shm provider": messages("shm", "shm"),
            "Within a host, against UCX": messages("shm", "ucx"),
            "Under Open MPI, against its own shared memory": [
                *messages("mpi-pair", "ob1"),
                Bar("mpi-collectives", "barrier", "ob1", "Barrier of 16 ranks"),
                Bar(
                    "mpi-collectives",
                    "alltoall:32768",
                    "ob1",
                    "All-to-all of 32 KiB, 16 ranks",
                ),
            ],
            "Over TCP on loopback, against libfabric's tcp provider": [
                *messages("tcp", "tcp"),
                Bar(
                    "tcp-threads", "rate:1048576", "tcp", "The same, with four threads"
                ),
            ],
            "GPU memory, between two processes that share a GPU": [
                Bar(
                    "gpu-messages",
                    "latency:8",
                    "shm",
                    "Latency of 8 bytes, against shm",
                ),
                Bar(
                    "gpu-rma",
                    "write:32768",
                    "ucx",
                    "Writes of 32 KiB blocks, against UCX",
                ),
                Bar(
                    "gpu-messages",
                    "rate:1048576",
                    "ucx",
                    "Stream of 1 MiB messages, against UCX",
                ),
            ],
        },
    ),
    "shm.svg": Plot(
        "Latency within a host, by message size",
        {
            "Against libfabric's shm provider": ping_pongs("shm"),
            "Against UCX": ping_pongs("ucx"),
        },
    ),
}
