#!/usr/bin/env python3
"""Measure all that this machine can, store the results, and write docs/performance.md's figures.

The groups that are run replace those in this machine's file in benchmarks/results. The
tables and plots are then written from every machine's file. Without BIN, nothing is measured.
"""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import page
from groups import GROUPS, ROOT, Group, Setup
from machine import Machine, Record, default_name, has_gpu, load_all, new_record
from programs import HERE, Command, Failure, use_build
from rounds import LEAST_ROUNDS, Contest, play, positive, report

# Libraries that find a GPU take a second longer to start, and may take other paths.
WITHOUT_GPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "FI_HMEM": "system",
    "UCX_MODULES": "^cuda",
    "OMPI_MCA_mtl_ofi_disable_hmem": "1",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="groups: " + " ".join(GROUPS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "bin", nargs="?", type=Path, metavar="BIN", help="the folder of a release build"
    )
    add("groups", nargs="*", metavar="GROUP", help="default: all")
    add("--skip", action="append", default=[], choices=GROUPS, metavar="GROUP")
    add("--minutes", type=float, default=13, help="the time to spend; default: 13")
    add(
        "--rounds", type=positive, help="the most rounds; default: depends on the group"
    )
    add("--quick", action="store_true", help="run each group for a moment; needs --out")
    add(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="write there, and not in the repository",
    )
    add("--check", action="store_true", help="fail if the docs differ from the results")
    add(
        "--machine", default=default_name(), metavar="NAME", help="default: %(default)s"
    )
    add(
        "--libfabric", type=Path, metavar="PREFIX", help="of libfabric and its fabtests"
    )
    add("--ucx-perftest", default="ucx_perftest", metavar="PROGRAM")
    add("--mpirun", default="mpirun", metavar="PROGRAM", help="with mpicc beside it")
    add("--oshrun", metavar="PROGRAM", help="Sandia OpenSHMEM's, with oshcc beside it")
    add(
        "--nccl-plugin", type=Path, metavar="FILE", help="aws-ofi-nccl's libnccl-net.so"
    )
    add(
        "--python", default=sys.executable, metavar="PROGRAM", help="for Weft's package"
    )
    args = parser.parse_intermixed_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}")
    if args.bin and args.check:
        parser.error("--check measures nothing, so it takes no BIN")
    if args.bin and not args.out and (args.quick or args.bin.resolve().name == "debug"):
        parser.error(
            "the repository stores only full runs of a release build, so give --out"
        )
    return args


def use_libfabric(prefix: Path) -> None:
    folders = {"LD_LIBRARY_PATH": "lib", "LIBRARY_PATH": "lib", "CPATH": "include"}
    for name, folder in (folders | {"PATH": "bin"}).items():
        path = [str(prefix.resolve() / folder), os.environ.get(name)]
        os.environ[name] = os.pathsep.join(filter(None, path))


def version_commands(args: argparse.Namespace) -> dict[str, Command]:
    commands: dict[str, Command] = {
        "libfabric": ["fi_info", "--version"],
        "UCX": [args.ucx_perftest.replace("ucx_perftest", "ucx_info"), "-v"],
        "Open MPI": [args.mpirun, "--version"],
        "OpenSSL": ["openssl", "version"],
        "Python": [args.python, "--version"],
    }
    packages = {
        "PyTorch": "torch",
        "NIXL": "nixl",
        "Mooncake": "mooncake-transfer-engine",
    }
    listing = "from importlib.metadata import distributions as all_of\n"
    listing += "base = lambda each: each.name.split('-cu')[0].removesuffix('-non')\n"
    listing += "print(*(each.version for each in all_of() if base(each) == '{}'))"
    for name, package in packages.items():
        commands[name] = [args.python, "-c", listing.format(package)]
    if args.nccl_plugin:
        commands["NCCL"] = [args.python, HERE / "nccl_all_reduce.py", "--version"]
    return commands


def environment_of(group: Group) -> dict[str, str]:
    return {} if group.uses_gpu else WITHOUT_GPU


def take_rounds(
    contests: Sequence[Contest], record: Record, most: int, seconds: float, end: float
) -> None:
    """Rounds beyond the least number are taken while they fit in `seconds`, and none passes `end`."""
    start = before = time.monotonic()
    for number, _ in zip(range(1, most + 1), play(contests, record)):
        now = time.monotonic()
        next_end, before = now + (now - before), now
        if next_end > end or (number >= LEAST_ROUNDS and next_end > start + seconds):
            break


def measure(args: argparse.Namespace, file: Path) -> bool:
    """Returns whether every contender that was run has given its figures."""
    end = time.monotonic() + 60 * args.minutes
    use_build(args.bin)
    if args.libfabric:
        use_libfabric(args.libfabric)
    setup, blank = Setup(args), new_record(args.bin)
    machine = Machine.load(file) if file.exists() else Machine(args.machine)
    with patch.dict(os.environ, WITHOUT_GPU):
        machine.describe_this_one(version_commands(args))
    notes: list[str] = []
    has_failed = False

    def finish(group: Group, record: Record) -> None:
        machine.store(group.name, record)
        machine.save(file)
        reasons = filter(None, [record.left_out, *record.failures])
        notes.extend(f"{group.name}: {reason}" for reason in reasons)

    # The groups that cannot run are found first, so that the others get their time.
    planned = []
    for group in (
        GROUPS[name] for name in args.groups or GROUPS if name not in args.skip
    ):
        try:
            if group.uses_gpu and not has_gpu():
                raise Failure("it has no NVIDIA GPU")
            planned.append((group, group.contests(setup)))
        except Failure as failure:
            print(*failure.args[1:], end="", file=sys.stderr)
            has_failed |= len(failure.args) > 1
            finish(group, replace(blank, left_out=failure.args[0]))

    for index, (group, contests) in enumerate(planned):
        start, record = (
            time.monotonic(),
            replace(blank, figures={}, distances={}, failures=[]),
        )
        shares = sum(each.share for each, _ in planned[index:])
        most = min(
            args.rounds or (1 if args.quick else group.most_rounds), group.most_rounds
        )
        if start < end:
            print(f"\n== {group.name}", flush=True)
            with patch.dict(os.environ, environment_of(group)):
                take_rounds(
                    contests, record, most, (end - start) * group.share / shares, end
                )
            report(record)
            print(f"It took {time.monotonic() - start:.1f} s.", flush=True)
        else:
            record.left_out = "the time ran out (`--minutes`)"
        has_failed |= bool(record.failures)
        finish(group, record)

    print("\nLeft out:" if notes else "\nNothing was left out.", *notes, sep="\n  ")
    return not has_failed


def main() -> None:
    args = parse_arguments()
    results, docs = args.out or HERE / "results", args.out or ROOT / "docs"
    is_right = True
    if args.bin:
        is_right = measure(args, results / f"{args.machine.lower()}.json")
    prose = (ROOT / "docs" / page.NAME).read_text()
    for name, text in page.files(prose, load_all(results)).items():
        file = docs / name
        if not args.check:
            docs.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        elif not file.exists() or file.read_text() != text:
            sys.exit(
                f"{file} differs from the stored results. Run benchmarks/measure.py."
            )
    sys.exit(not is_right)


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit("\n".join(failure.args))
