"""What measure.py measures. Each group gives its contests, or fails with the reason why it cannot."""

import argparse
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import compare_mpi
import compare_rust
from compare_providers import Pair, contests, weft_bench
from namespace import has_own_network
from programs import (
    HERE,
    Command,
    Failure,
    Variables,
    allowed_cores,
    compiled,
    cores_of_side,
    find,
    output_of,
    pinned,
    scratch,
)
from rounds import Contender, Contest, Times

KIB, MIB = 1 << 10, 1 << 20
ROOT = HERE.parent
UCX_ON_GPU = "ucx:sm,cuda_copy,cuda_ipc"


class Setup:
    """The programs that the command line names, and how long to run them."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.bin: Path = args.bin.resolve()
        self.weft = self.bin / "weft"
        self.milliseconds = self.amount(100, 2)

    def amount(self, full: int, quick: int) -> int:
        return quick if self.args.quick else full

    def pair(self, transport: str, **options: Any) -> Pair:
        folder = self.args.libfabric and self.args.libfabric / "bin"
        require(
            shutil.which("fi_rdm_tagged_bw", path=folder),
            "libfabric's benchmark programs were not found (`--libfabric`)",
        )
        return Pair(transport, folder, self.args.ucx_perftest, **options)

    def example(self, name: str) -> Path:
        program = self.bin / "examples" / name
        require(program.exists(), f"the example `{name}` has not been built")
        return program

    @cached_property
    def python_variables(self) -> Variables:
        """They have Python import the package from the build, if it was built there."""
        native, package = self.bin / "libweft_python.so", scratch() / "python/weft"
        if not native.exists():
            require(self.has_module("weft"), "the Python package has not been built")
            return {}
        shutil.copytree(
            ROOT / "python/weft", package, ignore=shutil.ignore_patterns("*.so")
        )
        (package / "_native.abi3.so").symlink_to(native)
        path = filter(None, [str(package.parent), os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(path)}

    @cached_property
    def python_modules(self) -> list[str]:
        listing = "import pkgutil; print(*(m.name for m in pkgutil.iter_modules()))"
        return output_of([self.args.python, "-c", listing]).split()

    def has_module(self, name: str) -> bool:
        """A module may have its version of CUDA in its name."""
        return any(each.split("_cu")[0] == name for each in self.python_modules)

    def python(
        self, script: Path, read: Callable[[Command, Variables], Times], *needs: str
    ) -> Contender:
        """A contender that says so if Python lacks a module."""

        def run() -> Times:
            for name in needs:
                require(self.has_module(name), f"Python has no `{name}` (`--python`)")
            return read([self.args.python, script], self.python_variables)

        return run


@dataclass(frozen=True)
class Group:
    name: str
    contests: Callable[[Setup], Sequence[Contest]]
    # Its part of the time, relative to the other groups.
    share: int
    most_rounds: int
    uses_gpu: bool


GROUPS: dict[str, Group] = {}


def group(share: int, most_rounds: int = 15) -> Callable[[Any], None]:
    def add(function: Any) -> None:
        name = function.__name__.replace("_", "-")
        GROUPS[name] = Group(name, function, share, most_rounds, name.startswith("gpu"))

    return add


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def require_cores(count: int) -> None:
    require(len(allowed_cores()) >= count, f"it takes {count} cores")


def require_own_network() -> None:
    require(has_own_network(), "it runs only in a network namespace of its own")


def figures(
    pattern: str, command: Command, variables: Variables | None = None
) -> Times:
    """The pattern finds each case and its figure in the command's output."""
    found = re.findall(pattern, output_of(command, variables), re.MULTILINE)
    return {case: float(figure) for case, figure in found}


def checked(pair: Pair, kind: str, sizes: list[int]) -> Times:
    """Gives 1 for each case that passes, since the times would be those of the check."""
    passed = replace(pair, checks_bytes=True).run(kind, sizes, 2 * pair.window)
    return dict.fromkeys(passed, 1)


# GPU memory. A process takes about a second to start, so each run has several sizes.


def on_gpu(setup: Setup, transport: str, window: int = 64) -> Pair:
    return setup.pair(transport, memory="cuda", window=window)


@group(share=40, most_rounds=5)
def gpu_rma(setup: Setup) -> list[Contest]:
    def contest(kind: str, transports: dict[str, str]) -> Contest:
        def run(name: str) -> Times:
            # shm may take a hundred times as long for each block.
            windows = setup.amount({"weft": 256, "shm": 8, "ucx": 32}[name], 1)
            pair = on_gpu(setup, transports[name], 512)
            return pair.run(kind, [4 * KIB, 32 * KIB], 512 * windows)

        return Contest({name: partial(run, name) for name in transports})

    both = {"weft": "weft", "shm": "shm"}
    on_gpu(setup, "weft")
    return [contest("write", both | {"ucx": UCX_ON_GPU}), contest("read", both)]


@group(share=35, most_rounds=5)
def gpu_messages(setup: Setup) -> list[Contest]:
    def contest(
        kind: str, sizes: list[int], count: int, name: str, other: str
    ) -> Contest:
        pairs = {"weft": on_gpu(setup, "weft"), name: on_gpu(setup, other)}
        count = setup.amount(count, 4)
        return Contest(
            {n: partial(p.run, kind, sizes, count) for n, p in pairs.items()}
        )

    return [
        contest("rate", [8, 64 * KIB, MIB], 32768, "ucx", UCX_ON_GPU),
        contest("latency", [8, 64 * KIB, MIB, 16 * MIB], 600, "shm", "shm"),
    ]


@group(share=85, most_rounds=5)
def gpu_blocks(setup: Setup) -> list[Contest]:
    program, count = setup.example("block_list"), setup.amount(4096, 64)

    def run(size: int, command: Command, variables: Variables) -> Times:
        # Both processes have threads of their own and of the driver's, so neither is pinned.
        command = [*command, str(count), str(size)]
        speeds = figures(r"^(write|read): .* ([\d.]+) GB/s", command, variables)
        return {
            f"list-{kind}:{size}": size / 1e3 / each for kind, each in speeds.items()
        }

    def in_rust(size: int, memory: str, provider: str) -> Contender:
        return partial(run, size, [program, memory, provider], {})

    def contenders(size: int) -> dict[str, Contender]:
        return {
            f"{provider} {memory}": in_rust(size, memory, provider)
            for provider in ("weft", "weft_tcp")
            for memory in ("cuda", "host")
        }

    in_python = setup.python(
        ROOT / "python/examples/kv_cache.py",
        lambda command, variables: run(32 * KIB, [*command, "cuda"], variables),
        "torch",
    )
    return [
        Contest(contenders(32 * KIB) | {"PyTorch": in_python}),
        Contest(contenders(4099)),
    ]


@group(share=10, most_rounds=1)
def gpu_checked(setup: Setup) -> list[Contest]:
    messages, blocks = [1, 4099, 65537, MIB + 3], [4099, 32771]
    cases = {"latency": messages, "rate": messages, "write": blocks, "read": blocks}
    pair = on_gpu(setup, "weft", 16)
    return [Contest({"weft": partial(checked, pair, *case)}) for case in cases.items()]


@group(share=55, most_rounds=5)
def gpu_nccl(setup: Setup) -> list[Contest]:
    plugin = setup.args.nccl_plugin
    require(plugin and plugin.exists(), "aws-ofi-nccl was not given (`--nccl-plugin`)")
    require_own_network()
    # NCCL fails if it cannot use the network that NCCL_NET names.
    libfabric = {
        "NCCL_NET": "Libfabric",
        "NCCL_NET_PLUGIN": str(plugin.resolve()),
    }
    transports = {
        "weft": libfabric | {"FI_PROVIDER": "weft"},
        "tcp": libfabric | {"FI_PROVIDER": "tcp"},
        "sockets": {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"},
    }

    def run(case: str, variables: Variables) -> Times:
        arguments = [str(64 * MIB), str(setup.amount(9, 1))]
        command: Command = [setup.args.python, HERE / "nccl_all_reduce.py", *arguments]
        return {case: figures(r"^(allreduce) (\S+)", command, variables)["allreduce"]}

    eight = {"NCCL_MIN_NCHANNELS": "8", "NCCL_MAX_NCHANNELS": "8"}
    return [
        Contest(
            {name: partial(run, case, each | more) for name, each in transports.items()}
        )
        for case, more in {"nccl-default": {}, "nccl-eight": eight}.items()
    ]


# Host memory, within a host.


def on_one_host(setup: Setup) -> dict[str, Pair]:
    return {
        name.partition(":")[0]: setup.pair(name) for name in ("weft", "shm", "ucx:sm")
    }


@group(share=14, most_rounds=41)
def shm_short(setup: Setup) -> list[Contest]:
    return contests(
        on_one_host(setup), "latency:8 rate:8", setup.amount(40, 2), setup.weft
    )


@group(share=20)
def shm_long(setup: Setup) -> list[Contest]:
    cases = [f"latency:{size * KIB}" for size in (4, 8, 16, 24, 64, 1024)]
    cases += [f"rate:{size * KIB}" for size in (16, 64, 1024)]
    return contests(on_one_host(setup), " ".join(cases), setup.amount(60, 2))


@group(share=12)
def shm_rma(setup: Setup) -> list[Contest]:
    sizes = (8, 16 * KIB, 128 * KIB, MIB)
    cases = " ".join(f"{kind}:{size}" for kind in ("write", "read") for size in sizes)
    pairs = {name: setup.pair(name) for name in ("weft", "shm")}
    return contests(pairs, cases, setup.amount(60, 2))


@group(share=6, most_rounds=25)
def connected(setup: Setup) -> list[Contest]:
    pairs = {name: setup.pair("weft", endpoint=name) for name in ("msg", "rdm")}
    milliseconds = setup.amount(40, 2)
    short = contests(pairs, "latency:8 rate:8", milliseconds, setup.weft)
    return short + contests(pairs, f"rate:{MIB}", milliseconds)


@group(share=4, most_rounds=1)
def host_checked(setup: Setup) -> list[Contest]:
    sizes, providers = [1, 4099, 65537], ("weft", "weft_tcp", "weft_efa")
    pairs = {name: setup.pair(name, window=4) for name in providers}
    return [
        Contest(
            {name: partial(checked, pair, kind, sizes) for name, pair in pairs.items()}
        )
        for kind in ("latency", "rate", "write", "read")
    ]


# Between hosts.

ENCRYPTED = {"FI_WEFT_ENCRYPT": "yes", "FI_WEFT_AUTH_KEY": "benchmark"}


@group(share=10)
def tcp(setup: Setup) -> list[Contest]:
    pairs = {name: setup.pair(name) for name in ("weft_tcp", "tcp")}
    cases = f"latency:8 rate:8 rate:{4 * KIB} rate:{64 * KIB} rate:{MIB}"
    return contests(pairs, cases, setup.milliseconds)


@group(share=8, most_rounds=7)
def tcp_encrypted(setup: Setup) -> list[Contest]:
    def cipher() -> Times:
        options = f"speed -mr -seconds 1 -bytes {16 * KIB} -evp aes-128-gcm".split()
        output = output_of(pinned(cores_of_side(0), [find("openssl"), *options]))
        return {f"rate:{MIB}": 1e6 * MIB / float(re.findall(r"\+F:.*:(.*)", output)[0])}

    pairs = {
        "encrypted": setup.pair("weft_tcp", variables=ENCRYPTED),
        "weft_tcp": setup.pair("weft_tcp"),
    }
    short, long = contests(pairs, f"latency:8 rate:{MIB}", setup.milliseconds)
    return [short, Contest({**long.contenders, "cipher": cipher})]


@group(share=8)
def tcp_threads(setup: Setup) -> list[Contest]:
    require_cores(10)
    pair = partial(setup.pair, cores_each=len(allowed_cores()) // 2)
    threads = {"FI_WEFT_TCP_THREADS": "4"}
    pairs = {
        "threads": pair("weft_tcp", variables=threads),
        "encrypted threads": pair("weft_tcp", variables=threads | ENCRYPTED),
        "tcp": pair("tcp"),
    }
    return contests(pairs, f"rate:{MIB}", 3 * setup.milliseconds)


@group(share=6)
def udp(setup: Setup) -> list[Contest]:
    pairs = {
        "weft_efa": setup.pair("weft_efa", variables={"FI_WEFT_EFA_DEVICE": "udp"}),
        "rxd": setup.pair("udp;ofi_rxd"),
    }
    return contests(pairs, f"latency:8 rate:{MIB}", setup.milliseconds)


@group(share=60, most_rounds=3)
def shaped_links(setup: Setup) -> list[Contest]:
    require(os.geteuid() == 0, "it needs root")
    find("ip"), find("tc")

    def run(case: str, provider: str) -> Times:
        seconds = str(setup.amount(1000, 300) / 1e3)
        command: Command = [
            HERE / "shaped_links.sh",
            setup.bin,
            case,
            provider,
            seconds,
        ]
        found = figures(r"^(rate|longest gap|round trip) ([\d.]+)", command)
        if case.startswith("cut"):
            return {case: 1e6 * found["longest gap"]}
        if case == "ping":
            return {case: 1e3 * found["round trip"]}
        return {f"links-{case}:{MIB}": 8 * MIB / 1e3 / found["rate"]}

    def contest(case: str, *providers: str) -> Contest:
        return Contest({name: partial(run, case, name) for name in providers})

    compared = ("one", "equal", "unequal", "capped", "ping")
    cuts = [contest(case, "weft_tcp") for case in ("cut-first", "cut-second")]
    return [contest(case, "weft_tcp", "tcp") for case in compared] + cuts


# Middleware and languages.


def under_mpi(setup: Setup, ranks: int, cases: list[str]) -> dict[str, Contender]:
    variables = compare_mpi.settings("weft", ["scalable", "ob1", "ucx"])
    milliseconds = setup.amount(50, 2)
    return compare_mpi.contenders(
        setup.args.mpirun, ranks, cases, milliseconds, variables
    )


@group(share=22, most_rounds=21)
def mpi_pair(setup: Setup) -> list[Contest]:
    cases = compare_mpi.PAIR_CASES
    return [
        Contest(under_mpi(setup, 2, cases[:2]), setup.weft),
        Contest(under_mpi(setup, 2, cases[2:])),
    ]


@group(share=25, most_rounds=9)
def mpi_collectives(setup: Setup) -> list[Contest]:
    require_cores(16)
    return [Contest(under_mpi(setup, 16, compare_mpi.COLLECTIVE_CASES))]


@group(share=5)
def openshmem(setup: Setup) -> list[Contest]:
    require(setup.args.oshrun, "Sandia OpenSHMEM was not given (`--oshrun`)")
    launcher = find(setup.args.oshrun)
    program = compiled("openshmem", launcher.with_name("oshcc"))
    command: Command = [launcher, "-n", "2", program, str(setup.amount(100_000, 100))]

    def run(provider: str) -> Times:
        variables = {"SHMEM_OFI_PROVIDER": provider, "FI_PROVIDER": provider}
        return figures(r"^([a-z-]+:8) (\S+)", command, variables)

    return [Contest({name: partial(run, name) for name in ("weft", "shm")}, setup.weft)]


@group(share=6, most_rounds=25)
def languages(setup: Setup) -> list[Contest]:
    setup.example("ping_pong")
    trips = setup.amount(100_000, 100)
    in_python = setup.python(
        ROOT / "python/examples/ping_pong.py",
        lambda command, variables: compare_rust.ping_pong(
            command, 8, trips // 20, variables
        ),
    )
    contenders = compare_rust.contenders(setup.bin, "weft", 8, trips)
    return [Contest(contenders | {"Python": in_python}, setup.weft)]


def engines_on(setup: Setup, memory: str) -> list[Contest]:
    require_own_network()
    modules = {"weft": "numpy", "nixl": "nixl", "mooncake": "mooncake"}
    found = setup.has_module("nixl") or setup.has_module("mooncake")
    require(found, "Python has neither NIXL nor Mooncake (`--python`)")

    def run(path: str, name: str, command: Command, variables: Variables) -> Times:
        command = [*command, memory, path, name]
        speeds = figures(r"(buffer|blocks) +([\d.]+) GB/s", command, variables)
        size = 128 * MIB
        return {
            f"{path}-{what}:{size}": size / 1e3 / each for what, each in speeds.items()
        }

    def contender(path: str, name: str) -> Contender:
        return setup.python(
            HERE / "compare_engines.py", partial(run, path, name), modules[name]
        )

    paths = ("local", "tcp")
    return [
        Contest({name: contender(path, name) for name in modules}) for path in paths
    ]


@group(share=60, most_rounds=5)
def engines(setup: Setup) -> list[Contest]:
    return engines_on(setup, "host")


@group(share=60, most_rounds=3)
def gpu_engines(setup: Setup) -> list[Contest]:
    return engines_on(setup, "cuda")


# Weft alone.


def loaded(setup: Setup, case: str, options: str, light: int, heavy: int) -> Contest:
    """One measurement of `weft bench`, whose last option takes the two values."""

    def run(value: int) -> Times:
        timed = f"-s 8 --time {setup.amount(50, 2)} {options} {value}"
        return {case: weft_bench(setup.weft, "weft", timed)}

    return Contest(
        {"heavy": partial(run, heavy), "light": partial(run, light)}, setup.weft
    )


@group(share=8)
def queues(setup: Setup) -> list[Contest]:
    many = setup.amount(100_000, 1000)
    kinds = ("match-posted", "match-unexpected")
    return [loaded(setup, kind, f"{kind} --queued", 300, many) for kind in kinds]


@group(share=4, most_rounds=25)
def idle_peers(setup: Setup) -> list[Contest]:
    return [loaded(setup, "latency:8", "latency --idle-peers", 0, setup.amount(64, 2))]


@group(share=3, most_rounds=7)
def threads(setup: Setup) -> list[Contest]:
    require_cores(8)
    contest = loaded(setup, "rate:8", "rate --threading safe --threads", 1, 4)
    return [Contest(contest.contenders)]


@group(share=4, most_rounds=1)
def memory(setup: Setup) -> list[Contest]:
    arguments = "4 8192 0.01" if setup.args.quick else "64 8192 2"
    command: Command = [compiled("all_to_all_memory"), *arguments.split()]

    def run() -> Times:
        output = output_of(command, {"FI_PROVIDER": "weft"})
        found = re.findall(r"(\d+) MiB (before|after)", output)
        return {f"memory-{when}": float(mib) for mib, when in found}

    return [Contest({"weft": run})]


@group(share=10, most_rounds=1)
def instructions(setup: Setup) -> list[Contest]:
    find("valgrind")
    require(
        (setup.bin / "weft-stand-ins").exists(), "`weft-stand-ins` has not been built"
    )
    table = cache(partial(output_of, [ROOT / "scripts/instructions.sh", setup.bin]))

    def column(name: str) -> Times:
        header, *lines = table().splitlines()
        index = header.split("budget")[1].split().index(name)
        counts = (re.split(r" +(\d+) / \d+", line) for line in lines)
        return {parts[0]: float(parts[1::2][index]) for parts in counts}

    names = ("domain-host", "safe-host", "safe-hmem", "safe-msg")
    return [Contest({name: partial(column, name) for name in names})]
