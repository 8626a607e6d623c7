#!/usr/bin/env python3
"""Run mpi.c under one Open MPI over Weft, over its own shared memory, and over UCX.

A case is KIND:BYTES. The kinds are latency, rate, barrier, allreduce and alltoall.
"""

import os
import shutil
import sys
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

PAIR_CASES = ["latency:8", "rate:8", "latency:1048576", "rate:1048576"]
COLLECTIVE_CASES = ["barrier", "allreduce:8", "alltoall:8", "alltoall:32768"]

# Each names one pml, so Open MPI fails instead of falling back on another.
OTHERS = {
    # Open MPI 5 still knows its sm by the name that it has in version 4.
    "ob1": {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"},
    # Open MPI takes UCX only on an RDMA card, unless it is told otherwise.
    "ucx": {
        "OMPI_MCA_pml": "ucx",
        "OMPI_MCA_btl": "self",
        "OMPI_MCA_pml_ucx_tls": "any",
        "OMPI_MCA_pml_ucx_devices": "any",
        "UCX_TLS": "sm,self",
    },
}


def over_libfabric(provider: str) -> dict[str, str]:
    return {
        "FI_PROVIDER": provider,
        "OMPI_MCA_pml": "cm",
        "OMPI_MCA_mtl": "ofi",
        "OMPI_MCA_mtl_ofi_provider_include": provider,
        "OMPI_MCA_btl": "self",
    }


def run(command: Command, cases: list[str], variables: dict[str, str]) -> Times:
    lines = map(str.split, output_of([*command, *cases], variables).splitlines())
    return {line[0]: float(line[1]) for line in lines if line and line[0] in cases}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("cases", nargs="*", help="default: depends on the ranks")
    parser.add_argument("--mpirun", default="mpirun", help="mpicc must be beside it")
    parser.add_argument("-n", "--ranks", type=positive, default=2, help="default: 2")
    parser.add_argument(
        "--vs", action="append", choices=list(OTHERS), help="default: both"
    )
    parser.add_argument(
        "--time", type=positive, default=200, help="ms for each case; default: 200"
    )
    args = parser.parse_intermixed_args()
    use_build(args.bin)
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    mpirun = Path(shutil.which(args.mpirun) or sys.exit(f"no {args.mpirun} was found"))
    mpicc = mpirun.with_name(mpirun.name.replace("mpirun", "mpicc"))
    cases = args.cases or (PAIR_CASES if args.ranks == 2 else COLLECTIVE_CASES)

    with TemporaryDirectory() as folder:
        program = Path(folder, "mpi")
        output_of([mpicc, "-O2", "-o", program, HERE / "mpi.c"], {"OMPI_CC": "cc"})
        # The ranks pin themselves, to the cores that the other benchmarks use.
        placement = ["--use-hwthread-cpus", "--oversubscribe", "--bind-to", "none"]
        launcher = [str(mpirun), *placement, "-n", str(args.ranks)]
        command = [*launcher, str(program), str(args.time)]
        settings = {args.provider: over_libfabric(args.provider)}
        settings |= {name: OTHERS[name] for name in args.vs or OTHERS}
        compare(
            {name: partial(run, command, cases, settings[name]) for name in settings},
            args.rounds,
        )


if __name__ == "__main__":
    main()
