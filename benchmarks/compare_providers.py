#!/usr/bin/env python3
"""Compare Weft with UCX's ucx_perftest, or with another provider in libfabric's programs.

A case is latency:BYTES or rate:BYTES. A provider is timed by libfabric's
fi_rdm_tagged_pingpong and fi_rdm_tagged_bw if --fabtests names their folder, and by
`weft bench` if not. For two providers under `weft bench`, use its own --vs.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from rounds import (
    DEADLINE_SECONDS,
    Command,
    Times,
    argument_parser,
    compare,
    output_of,
    positive,
    use_build,
)

LOOPBACK = "127.0.0.1"
# The programs send in windows of this many messages.
WINDOW = 64


@dataclass(frozen=True)
class Case:
    kind: str
    size: int

    def __str__(self) -> str:
        return f"{self.kind}:{self.size}"


def parse_case(text: str) -> Case:
    if not (match := re.fullmatch(r"(latency|rate):(\d+)", text)):
        raise argparse.ArgumentTypeError("write latency:BYTES or rate:BYTES")
    return Case(match[1], int(match[2]))


def unused_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    """Asks the kernel, because a server would take a trial connection for its client."""
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    return bool(re.search(rf":{port:04X} 0+:0000 0A ", tables))


def run_pair(command: Command, port: int, variables: dict[str, str]) -> list[str]:
    """Runs a server and its client on a core each. Returns the client's last line."""
    cores = (sorted(os.sched_getaffinity(0)) * 2)[:2]
    server_command, client_command = (
        ["taskset", "--cpu-list", str(core), *command] for core in cores
    )
    environment, deadline = os.environ | variables, time.monotonic() + DEADLINE_SECONDS
    server = subprocess.Popen(
        server_command, env=environment, stdout=subprocess.DEVNULL
    )
    try:
        while not is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command[0]} did not start listening")
            time.sleep(0.01)
        output = output_of([*client_command, LOOPBACK], variables)
        server.wait(DEADLINE_SECONDS)
    finally:
        server.terminate()
        server.wait()
    return output.strip().splitlines()[-1].split()


@dataclass(frozen=True)
class Runner:
    """Each method times one case, and returns the microseconds of one message."""

    weft: Path
    fabtests: Path | None
    ucx_perftest: str
    memory: str
    milliseconds: int

    def weft_bench(self, provider: str, case: Case) -> float:
        options = f"{case.kind} -s {case.size} --time {self.milliseconds} --json -"
        options += f" --memory {self.memory}"
        report = output_of([self.weft, "bench", "-p", provider, *options.split()])
        rows = json.loads(report)["results"]
        (row,) = (row for row in rows if row["memory"] == [self.memory] * 2)
        return 1e6 * float(row["seconds"] or sys.exit(row["trouble"]))

    def libfabric(self, provider: str, case: Case, count: int) -> float:
        assert self.fabtests
        port, name = unused_port(), {"latency": "pingpong", "rate": "bw"}[case.kind]
        options = f"-s {LOOPBACK} -E={port} -S {case.size} -I {count}"
        options += "" if self.memory == "host" else f" -D {self.memory}"
        program = self.fabtests / f"fi_rdm_tagged_{name}"
        line = run_pair([program, "-p", provider, *options.split()], port, {})
        megabytes_a_second, microseconds = float(line[-3]), float(line[-2])
        # Both have two decimals, so the larger has more significant digits.
        if megabytes_a_second > microseconds:
            return case.size / megabytes_a_second
        return microseconds

    def ucx(self, transports: str, case: Case, count: int) -> float:
        port, test = unused_port(), {"latency": "tag_lat", "rate": "tag_bw"}[case.kind]
        options = f"-p {port} -t {test} -s {case.size} -n {count} -m {self.memory}"
        command = [self.ucx_perftest, *options.split(), "-w", "100", "-f"]
        messages_a_second = run_pair(command, port, {"UCX_TLS": transports})[-1]
        return 1e6 / float(messages_a_second)

    def counted(self, contender: str, case: Case, count: int) -> float:
        if contender.startswith("ucx:"):
            return self.ucx(contender.removeprefix("ucx:"), case, count)
        return self.libfabric(contender, case, count)

    def time(self, contender: str, case: Case) -> float:
        if not self.fabtests and not contender.startswith("ucx:"):
            return self.weft_bench(contender, case)
        return self.counted(contender, case, count_for(self, contender, case))


@cache
def count_for(runner: Runner, contender: str, case: Case) -> int:
    """How many messages fill the time of a round, by a short trial."""
    microseconds = runner.counted(contender, case, 4 * WINDOW)
    return WINDOW * max(2, round(runner.milliseconds * 1e3 / microseconds / WINDOW))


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
    runner = Runner(
        args.bin / "weft", args.fabtests, args.ucx_perftest, args.memory, args.time
    )

    def run(contender: str, case: Case) -> Times:
        return {str(case): runner.time(contender, case)}

    # One case at a time keeps the runs that are compared close together.
    for case in args.cases:
        names = [args.provider, *args.vs]
        compare({name: partial(run, name, case) for name in names}, args.rounds)


if __name__ == "__main__":
    main()
