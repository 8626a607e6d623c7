#!/usr/bin/env python3
"""Compare the Rust example ping_pong with the same loop in C, through libfabric.

The example must have been built: it is taken from the folder examples, beside weft.
"""

from functools import partial
from pathlib import Path

from programs import Command, Variables, compiled, output_of, use_build
from rounds import Contender, Contest, Times, argument_parser, compare, positive


def ping_pong(program: Command, size: int, trips: int, variables: Variables) -> Times:
    """The programs in C, Rust and Python take the same arguments, and end their line alike."""
    output = output_of([*program, str(size), str(trips)], variables)
    return {f"latency:{size}": float(output.split()[-2])}


def contenders(bin: Path, provider: str, size: int, trips: int) -> dict[str, Contender]:
    programs = {"Rust": bin / "examples/ping_pong", "C": compiled("ping_pong")}
    return {
        name: partial(ping_pong, [program], size, trips, {"FI_PROVIDER": provider})
        for name, program in programs.items()
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("-s", "--size", type=int, default=8, help="default: 8")
    parser.add_argument(
        "--trips", type=positive, default=200_000, help="in a round; default: 200000"
    )
    args = parser.parse_args()
    use_build(args.bin)
    build = partial(contenders, args.bin, args.provider, args.size, args.trips)
    compare(lambda: [Contest(build(), args.bin / "weft")], args.rounds)


if __name__ == "__main__":
    main()
