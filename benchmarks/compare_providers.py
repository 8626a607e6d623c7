#!/usr/bin/env python3
"""Compare Weft with UCX's ucx_perftest, or with another provider in libfabric's programs.

A case is KIND:BYTES, and the kinds are latency, rate, write and read. A provider is timed
by libfabric's programs if --fabtests names their folder, and by `weft bench` if not. For
two providers under `weft bench`, use its own --vs.
"""

import argparse
import json
import re
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from programs import (
    DEADLINE_SECONDS,
    Command,
    Failure,
    Variables,
    cores_of_side,
    find,
    output_of,
    pinned,
    scratch,
    started,
    use_build,
)
from rounds import Contender, Contest, Times, argument_parser, compare, positive

LOOPBACK = "127.0.0.1"
UCX_TESTS = {
    "latency": "tag_lat",
    "rate": "tag_bw",
    "write": "ucp_put_bw",
    "read": "ucp_get",
}


def parse_case(text: str) -> tuple[str, int]:
    kind, _, size = text.partition(":")
    if kind not in UCX_TESTS or not size.isdigit():
        raise argparse.ArgumentTypeError("write a case such as latency:8 or rate:4096")
    return kind, int(size)


def unused_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    """Asks the kernel, because a server would take a trial connection for its client."""
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    return bool(re.search(rf":{port:04X} 0+:0000 0A ", tables))


def weft_bench(weft: Path, provider: str, options: str, memory: str = "host") -> float:
    """The microseconds of the one measurement that the options name."""
    options += f" --memory {memory} --json -"
    rows = json.loads(output_of([weft, "bench", "-p", provider, *options.split()]))
    (row,) = (row for row in rows["results"] if row["memory"] == [memory] * 2)
    if not row["seconds"]:
        raise Failure(row["trouble"])
    return 1e6 * float(row["seconds"])


@dataclass(frozen=True)
class Pair:
    """A server and its client, in libfabric's programs or UCX's."""

    # A provider, or ucx:TRANSPORTS.
    transport: str
    fabtests: Path | None = None
    ucx_perftest: str = "ucx_perftest"
    # The part of a program's name that says which endpoint and calls it uses.
    endpoint: str = "rdm_tagged"
    memory: str = "host"
    # How many operations a stream has in flight.
    window: int = 64
    cores_each: int = 1
    checks_bytes: bool = False
    variables: Variables = field(default_factory=dict)

    def run(self, kind: str, sizes: Sequence[int], count: int) -> Times:
        """Times `count` operations of each size, with one start of the programs."""
        window = 1 if kind == "latency" else self.window
        count, warm_up = (
            window * max(1, round(n / window)) for n in (count, count / 8)
        )
        program = self._ucx if self.transport.startswith("ucx:") else self._libfabric
        sizes = sorted(sizes)
        times = program(kind, sizes, count, warm_up, window)
        return {f"{kind}:{size}": time for size, time in zip(sizes, times, strict=True)}

    def lasting(self, milliseconds: int, kind: str, size: int) -> Contender:
        """Each round has as many operations as would have filled the time in the last."""
        last: Times = {}

        def run() -> Times:
            if not last:
                trial = min(20 * milliseconds, (16 << 20) // max(size, 1) + 1)
                last.update(self.run(kind, [size], trial))
            (microseconds,) = last.values()
            count = round(milliseconds * 1e3 / max(microseconds, 0.01))
            last.update(self.run(kind, [size], count))
            return dict(last)

        return run

    def _libfabric(
        self, kind: str, sizes: list[int], count: int, warm_up: int, window: int
    ) -> list[float]:
        name = {
            "latency": f"fi_{self.endpoint}_pingpong",
            "rate": f"fi_{self.endpoint}_bw",
        }.get(kind, "fi_rma_bw")
        port, listed = unused_port(), ",".join(map(str, sizes))
        options = f"-s {LOOPBACK} -m -S l:{listed}"
        options += f" -I {count} -w {warm_up} -W {window}"
        options += f" -e rdm -o {kind}" * (name == "fi_rma_bw")
        options += f" -D {self.memory}" * (self.memory != "host")
        options += " -v" * self.checks_bytes
        program = find(self.fabtests / name if self.fabtests else name)
        command: Command = [program, "-p", self.transport, *options.split()]
        # A connected endpoint listens itself. The others exchange addresses over a socket.
        flags = ("-B", "-P") if self.endpoint == "msg" else ("-E=", "-E=")
        server, client = ([*command, f"{flag}{port}"] for flag in flags)
        output = self._run_both(server, client, port, {})
        return [float(time) for time in re.findall(r"usec/xfer: ([\d.]+)", output)]

    def _ucx(
        self, kind: str, sizes: list[int], count: int, warm_up: int, window: int
    ) -> list[float]:
        port, batch = unused_port(), scratch() / "ucx-batch"
        batch.write_text("".join(f"case -s {size}\n" for size in sizes))
        options = f"-p {port} -t {UCX_TESTS[kind]} -m {self.memory} -f -b {batch}"
        options += f" -n {count} -w {warm_up}" + f" -O {window}" * (kind != "latency")
        command: Command = [find(self.ucx_perftest), *options.split()]
        transports = {"UCX_TLS": self.transport.removeprefix("ucx:")}
        output = self._run_both(command, command, port, transports)
        rates = re.findall(r"^ *case .* ([\d.]+) *$", output, re.MULTILINE)
        return [1e6 / max(float(rate), 1) for rate in rates]

    def _run_both(
        self, server: Command, client: Command, port: int, variables: Variables
    ) -> str:
        """Returns what the client has printed."""
        name = Path(server[0]).name
        server = pinned(cores_of_side(0, self.cores_each), server)
        client = pinned(cores_of_side(1, self.cores_each), [*client, LOOPBACK])
        variables = {**self.variables, **variables}
        deadline = time.monotonic() + DEADLINE_SECONDS
        with started(server, variables) as (process, finish):
            while not is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    finish()
                    raise Failure(f"`{name}` did not listen")
                time.sleep(0.005)
            try:
                output = output_of(client, variables)
            except Failure:
                # A server that has failed is the likelier cause.
                if process.poll():
                    finish()
                raise
            finish()
        return output


def contests(
    pairs: Mapping[str, Pair], cases: str, milliseconds: int, probe: Path | None = None
) -> list[Contest]:
    """A contest for each case keeps the runs that are compared close together."""
    return [
        Contest(
            {name: pair.lasting(milliseconds, *case) for name, pair in pairs.items()},
            probe,
        )
        for case in map(parse_case, cases.split())
    ]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("cases", nargs="+", type=parse_case)
    parser.add_argument(
        "--vs",
        action="append",
        required=True,
        help="a provider, or ucx:TRANSPORTS such as ucx:sm; repeat for more",
    )
    parser.add_argument("--fabtests", type=Path, metavar="FOLDER")
    parser.add_argument("--ucx-perftest", default="ucx_perftest", metavar="PROGRAM")
    parser.add_argument("--memory", choices=["host", "cuda"], default="host")
    parser.add_argument(
        "--time", type=positive, default=300, help="ms for each case; default: 300"
    )
    args = parser.parse_intermixed_args()
    use_build(args.bin)
    weft = args.bin / "weft"

    def bench(provider: str, kind: str, size: int) -> Times:
        options = f"{kind} -s {size} --time {args.time}"
        return {f"{kind}:{size}": weft_bench(weft, provider, options, args.memory)}

    def contender(name: str, kind: str, size: int) -> Contender:
        if not args.fabtests and not name.startswith("ucx:"):
            return partial(bench, name, kind, size)
        pair = Pair(name, args.fabtests, args.ucx_perftest, memory=args.memory)
        return pair.lasting(args.time, kind, size)

    names, probe = [args.provider, *args.vs], weft if args.memory == "host" else None
    each = [{name: contender(name, *case) for name in names} for case in args.cases]
    compare(lambda: [Contest(contenders, probe) for contenders in each], args.rounds)


if __name__ == "__main__":
    main()
