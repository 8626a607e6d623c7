"""Checks the manual, in the environment that manual.sh sets up.

usage: run.py BIN_DIR SCRATCH [PAGE...]
"""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pages import Block, blocks, broken_links

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
BIN, SCRATCH = Path(sys.argv[1]), Path(sys.argv[2])
DEADLINE = 180

CC = "cc -Wall -Werror -o sample sample.c -lfabric"
RUSTC = (
    "rustc --edition 2024 -D warnings -C strip=debuginfo -L target/debug/deps"
    " --extern weft=target/debug/libweft.rlib sample.rs"
)
# For each language, the file that a block is saved as and the command that runs it.
LANGUAGES = {
    "sh": ("sample.sh", "bash -e -o pipefail sample.sh"),
    "python": ("sample.py", "python3 sample.py"),
    "c": ("sample.c", f"{CC} && weft run -- ./sample"),
    "rust": ("sample.rs", f"{RUSTC} && ./sample"),
}
ON_STAND_IN = "export LD_LIBRARY_PATH=$(weft-stand-ins cuda); "


class Failure(Exception):
    pass


def make_folder(page: Path) -> Path:
    """A folder that looks like a checkout after a build, and is the reader's home too."""
    folder = SCRATCH / page.relative_to(ROOT).with_suffix("")
    (folder / "target").mkdir(parents=True)
    for entry in ROOT.iterdir():
        if entry.name != "target":
            (folder / entry.name).symlink_to(entry)
    for profile in ("debug", "release"):
        (folder / "target" / profile).symlink_to(BIN)
    return folder


def run(block: Block, folder: Path) -> str:
    """Runs a block, and returns what it printed."""
    file, command = LANGUAGES[block.language]
    (folder / file).write_text(block.text)
    if "gpu" in block.marks:
        command = ON_STAND_IN + command
    paths = {"HOME": folder, "TMPDIR": folder, "CARGO_TARGET_DIR": folder / "target"}
    result = subprocess.run(
        [
            "timeout",
            "-s",
            "KILL",
            str(DEADLINE),
            HERE / "hosts.sh",
            "sh",
            "-c",
            command,
        ],
        cwd=folder,
        env=os.environ | {name: str(path) for name, path in paths.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if result.returncode == -signal.SIGKILL:
        raise Failure(f"it took more than {DEADLINE} s:\n{result.stdout}")
    if result.returncode:
        raise Failure(f"it ended with status {result.returncode}:\n{result.stdout}")
    return result.stdout


def check_output(block: Block, printed: str) -> None:
    for line in block.text.splitlines():
        if not re.search(".*".join(map(re.escape, line.split("…"))), printed):
            raise Failure(f"the block before it did not print {line!r}:\n{printed}")


def check_run_by(block: Block, script: str) -> None:
    """Each command must be that script, or appear in it with its subcommand."""
    is_in_ci = re.fullmatch(r"\.ci/run|scripts/(test|checks/[\w-]+)\.sh", script)
    if not is_in_ci or not (ROOT / script).exists():
        raise Failure(f"CI runs no script {script}")
    known = script + (ROOT / script).read_text()
    command = r"^(?:\w+=\S* +)*([\w./~-]+)(?: +([a-z]+)(?= |$))?"
    for words in re.findall(command, block.text, re.MULTILINE):
        if not all(Path(word).name in known for word in words):
            raise Failure(f"{script} does not run {' '.join(words)}")


def check_block(block: Block, later: list[Block], folder: Path, printed: str) -> str:
    """Checks a block as its marks say. Returns what it printed, if it ran."""
    match block.language, list(block.marks):
        case "text", []:
            pass
        case "text", ["output"]:
            check_output(block, printed)
        case "sh", ["run-by"]:
            check_run_by(block, block.marks["run-by"])
        case "sh", ["needs"]:
            if subprocess.run(["bash", "-nc", block.text], check=False).returncode:
                raise Failure("its syntax is wrong")
            print(
                f"    not run, for want of {block.marks['needs']}: {block.text.splitlines()}"
            )
        case _, ["file"]:
            name = block.marks["file"]
            if not any(name in other.text for other in later):
                raise Failure(f"no later block uses {name}")
            (folder / name).write_text(block.text)
        case language, [] | ["gpu"] if language in LANGUAGES:
            return run(block, folder)
        case _:
            raise Failure("its language or its mark is unknown; see docs/testing.md")
    return ""


def check_page(page: Path) -> bool:
    name, start = page.relative_to(ROOT), time.monotonic()
    failures = [f"{name}: the link {link} leads nowhere" for link in broken_links(page)]
    found, folder, printed = blocks(page), make_folder(page), ""
    for index, block in enumerate(found):
        try:
            printed = check_block(block, found[index + 1 :], folder, printed)
        except Failure as failure:
            failures.append(f"{name}:{block.line}: {failure}")
    passed = f"ok  {name}: {len(found)} blocks, {time.monotonic() - start:.0f} s"
    print("\n".join(f"FAILED: {text}" for text in failures) or passed, flush=True)
    return not failures


def main() -> int:
    pages = [Path(name).resolve() for name in sys.argv[3:]]
    pages = pages or sorted([*ROOT.glob("*.md"), *ROOT.glob("*/*.md")])
    with ThreadPoolExecutor(2) as pool:
        return 0 if all(list(pool.map(check_page, pages))) else 1


if __name__ == "__main__":
    sys.exit(main())
