"""Building and running other programs, with a deadline, on Weft's build."""

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from namespace import has_own_network

HERE = Path(__file__).resolve().parent
DEADLINE_SECONDS = float(os.environ.get("BENCHMARK_TIMEOUT", "120"))

Command = Sequence[str | Path]
Variables = Mapping[str, str]

INTERFACE_SETTINGS = (
    "FI_WEFT_IFACE",
    "FI_TCP_IFACE",
    "FI_NET_IFACE",
    "FI_UDP_IFACE",
    "FI_SOCKETS_IFACE",
    "UCX_NET_DEVICES",
    "NCCL_SOCKET_IFNAME",
    "OMPI_MCA_oob_tcp_if_include",
    "PMIX_MCA_if_include",
    "PRTE_MCA_if_include",
)


class Failure(Exception):
    """Says in one line why there is no figure. Any further argument is a program's output."""


def use_build(folder: Path) -> None:
    """Has every later command load Weft from `folder`, and keep to loopback."""
    if not (folder / "libweft_fi.so").exists():
        raise SystemExit(f"{folder} has no libweft_fi.so")
    os.environ["FI_PROVIDER_PATH"] = str(folder.resolve())
    os.environ.update(dict.fromkeys(INTERFACE_SETTINGS, "lo"))
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    has_own_network()


def find(program: str | Path) -> Path:
    if found := shutil.which(program):
        return Path(found)
    raise Failure(f"`{Path(program).name}` was not found")


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def cores_of_side(side: int, count: int = 1) -> list[int]:
    """The cores for one of two processes. They share, where there are too few."""
    return (allowed_cores() * 2 * count)[side * count : (side + 1) * count]


def pinned(cores: Sequence[int], command: Command) -> Command:
    return ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]


@contextmanager
def started(
    command: Command, variables: Variables | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], Callable[[], str]]]:
    """Gives the process, and a function that waits for its success and returns its output.

    Nothing that the process has started outlives the block.
    """
    words = [str(word) for word in command]
    name = Path(words[3] if words[0] == "taskset" else words[0]).name

    def signal_all(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    def finish() -> str:
        try:
            status = process.wait(DEADLINE_SECONDS)
            trouble = f"ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            trouble = f"did not end within {DEADLINE_SECONDS:.0f} s"
        output.seek(0)
        errors.seek(0)
        if trouble:
            log = f"{shlex.join(words)}\n{output.read()}{errors.read()}"
            raise Failure(f"`{name}` {trouble}", log)
        return str(output.read())

    with (
        TemporaryFile("w+", errors="replace") as output,
        TemporaryFile("w+", errors="replace") as errors,
    ):
        process = subprocess.Popen(
            [find(words[0]), *words[1:]],
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        try:
            yield process, finish
        finally:
            # A launcher ends its ranks only if it is asked first.
            signal_all(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            signal_all(signal.SIGKILL)
            process.wait()


def output_of(command: Command, variables: Variables | None = None) -> str:
    """Runs a command that must succeed."""
    with started(command, variables) as (_, finish):
        return finish()


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory()


def scratch() -> Path:
    """A folder that lasts as long as this process."""
    return Path(_scratch().name)


@cache
def compiled(name: str, wrapper: Path | None = None) -> Path:
    """Builds a C program of this folder, with libfabric or by a wrapper such as mpicc."""
    program = scratch() / name
    command: Command = [wrapper or "cc", "-O2", "-o", program, HERE / f"{name}.c"]
    output_of([*command, *([] if wrapper else ["-lfabric"])], {"OMPI_CC": "cc"})
    return program
