#!/usr/bin/env python3
"""Run mpi.c under one Open MPI over Weft, over its own shared memory, and over UCX.

A case is KIND:BYTES. The kinds are latency, rate, barrier, allreduce and alltoall.
"""

from collections.abc import Sequence
from functools import partial

from programs import Variables, compiled, find, output_of, use_build
from rounds import Contender, Contest, Times, argument_parser, compare, positive

PAIR_CASES = ["latency:8", "rate:8", "latency:1048576", "rate:1048576"]
COLLECTIVE_CASES = ["barrier", "allreduce:8"]
COLLECTIVE_CASES += [f"alltoall:{size}" for size in (8, 4096, 32768, 262144)]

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


def settings(provider: str, others: Sequence[str]) -> dict[str, Variables]:
    """Among the others, "scalable" is the same provider with scalable endpoints."""
    ours = {
        "FI_PROVIDER": provider,
        "OMPI_MCA_pml": "cm",
        "OMPI_MCA_mtl": "ofi",
        "OMPI_MCA_mtl_ofi_provider_include": provider,
        "OMPI_MCA_btl": "self",
    }
    known = OTHERS | {"scalable": ours | {"OMPI_MCA_mtl_ofi_enable_sep": "1"}}
    return {provider: ours, **{name: known[name] for name in others}}


def contenders(
    mpirun: str,
    ranks: int,
    cases: Sequence[str],
    milliseconds: int,
    variables: dict[str, Variables],
) -> dict[str, Contender]:
    launcher = find(mpirun)
    program = compiled(
        "mpi", launcher.with_name(launcher.name.replace("mpirun", "mpicc"))
    )
    # The ranks pin themselves, to the cores that the other benchmarks use.
    options = f"--use-hwthread-cpus --oversubscribe --bind-to none -n {ranks}".split()
    command = [str(launcher), *options, str(program), str(milliseconds), *cases]

    def run(name: str) -> Times:
        lines = map(str.split, output_of(command, variables[name]).splitlines())
        return {line[0]: float(line[1]) for line in lines if line and line[0] in cases}

    return {name: partial(run, name) for name in variables}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("cases", nargs="*", help="default: depends on the ranks")
    parser.add_argument("--mpirun", default="mpirun", help="mpicc must be beside it")
    parser.add_argument("-n", "--ranks", type=positive, default=2, help="default: 2")
    parser.add_argument(
        "--vs",
        action="append",
        choices=[*OTHERS, "scalable"],
        help="default: ob1 and ucx",
    )
    parser.add_argument(
        "--time", type=positive, default=200, help="ms for each case; default: 200"
    )
    args = parser.parse_intermixed_args()
    use_build(args.bin)
    cases = args.cases or (PAIR_CASES if args.ranks == 2 else COLLECTIVE_CASES)
    variables = settings(args.provider, args.vs or list(OTHERS))
    probe = args.bin / "weft" if args.ranks == 2 else None
    build = partial(contenders, args.mpirun, args.ranks, cases, args.time, variables)
    compare(lambda: [Contest(build(), probe)], args.rounds)


if __name__ == "__main__":
    main()
