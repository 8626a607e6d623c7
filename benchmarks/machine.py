"""A machine's stored results: what it is, and the rounds of each group."""

import ctypes
import hashlib
import json
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path

from programs import Command, Failure, allowed_cores, output_of
from rounds import Results


@dataclass
class Record(Results):
    """One group's results, with where they came from."""

    date: str = ""
    # The version of Weft, and the start of the SHA-256 of its provider file.
    build: str = ""
    # Why the machine could not run the group.
    left_out: str = ""


@dataclass
class Machine:
    name: str
    processor: str = ""
    cores: int = 0
    gpu: str = ""
    kernel: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    groups: dict[str, Record] = field(default_factory=dict)

    @staticmethod
    def load(file: Path) -> "Machine":
        stored = json.loads(file.read_text())
        groups = {name: Record(**each) for name, each in stored.pop("groups").items()}
        return Machine(**stored, groups=groups)

    def save(self, file: Path) -> None:
        text = json.dumps(asdict(self), indent=1)
        # Each list of rounds takes one line.
        text = re.sub(
            r"\[\n[^]]*]", lambda rounds: re.sub(r"\n *", "", rounds[0]), text
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".new").write_text(text + "\n")
        file.with_suffix(".new").replace(file)

    def describe_this_one(self, programs: dict[str, Command]) -> None:
        """Each of the programs prints the version of what it is listed under."""
        self.processor, self.cores = processor(), len(allowed_cores())
        self.kernel = "Linux " + platform.release().partition("-")[0]
        with suppress(Failure, IndexError):
            query = [
                "nvidia-smi",
                "--query-gpu=name,driver_version",
                "--format=csv,noheader",
            ]
            self.gpu = output_of(query).splitlines()[0].replace(", ", ", driver ")
        for name, command in programs.items():
            with suppress(Failure, IndexError):
                self.versions[name] = re.findall(r"\d+(?:\.\d+)+", output_of(command))[
                    0
                ]

    def store(self, group: str, record: Record) -> None:
        """Earlier figures are kept if there are no new ones."""
        if record.figures or not self.groups.get(group, record).figures:
            self.groups[group] = record


def new_record(bin: Path) -> Record:
    version = output_of([bin / "weft", "--version"]).split()[-1]
    digest = hashlib.sha256((bin / "libweft_fi.so").read_bytes()).hexdigest()
    return Record(date=date.today().isoformat(), build=f"{version} ({digest[:8]})")


def processor() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        re.sub(r"\((R|TM)\)| Processor| CPU", "", names[0])
        if names
        else platform.machine()
    )


def default_name() -> str:
    """The processor's family, such as Xeon."""
    return next(
        word for word in processor().split() if word not in ("AMD", "Intel", "INTEL")
    )


def has_gpu() -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return False


def load_all(folder: Path) -> list[Machine]:
    """The machine with the most cores comes first."""
    machines = map(Machine.load, sorted(folder.glob("*.json")))
    return sorted(machines, key=lambda machine: -machine.cores)
