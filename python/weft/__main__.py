"""The `weft` command, which the wheel carries beside the provider files."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    command = Path(__file__).parent / "bin" / "weft"
    # Python ignores these, and the programs that the command starts would too.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command, ["weft", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"weft: cannot run {command}: {error.strerror}")


if __name__ == "__main__":
    main()
