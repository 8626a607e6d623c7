"""What the tests share."""

import random
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable

import weft

Pair = tuple[weft.Endpoint, weft.Endpoint]

TIMEOUT = 30
MOMENT = 0.02
LONG = 3 << 20


def pattern(size: int) -> bytes:
    return random.Random(size).randbytes(size)


def eventually(is_true: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def start(program: str, *arguments: object) -> subprocess.Popen[str]:
    """Another interpreter, which has imported sys and weft."""
    program = "import sys, weft\n" + textwrap.dedent(program)
    command = [sys.executable, "-u", "-c", program, *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
