#!/usr/bin/env python3
"""Compare the Rust example ping_pong with the same loop in C, through libfabric.

The example must have been built: it is taken from the folder examples, beside weft.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rounds import (
    HERE,
    Command,
    Times,
    argument_parser,
    compare,
    output_of,
    positive,
    use_build,
)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("-s", "--size", type=int, default=8, help="default: 8")
    parser.add_argument(
        "--trips", type=positive, default=200_000, help="in a round; default: 200000"
    )
    args = parser.parse_args()
    use_build(args.bin)

    def run(program: Path) -> Times:
        command: Command = [program, str(args.size), str(args.trips)]
        *_, microseconds, _ = output_of(command, {"FI_PROVIDER": args.provider}).split()
        return {f"latency:{args.size}": float(microseconds)}

    with TemporaryDirectory() as folder:
        in_rust, in_c = args.bin / "examples/ping_pong", Path(folder, "ping_pong")
        output_of(["cc", "-O2", "-o", in_c, HERE / "ping_pong.c", "-lfabric"])
        compare({"Rust": partial(run, in_rust), "C": partial(run, in_c)}, args.rounds)


if __name__ == "__main__":
    main()
