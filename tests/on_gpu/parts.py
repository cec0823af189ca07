"""The parts of the evidence. Each kind gives the arguments of a Python process, and reads what that has written."""

import json
import os
from dataclasses import dataclass
from xml.etree import ElementTree

from tests.on_gpu.results import Result

NO_CARD = "torch finds no CUDA device"


@dataclass
class Part:
    name: str
    subject: str
    seconds: float = 60
    """After this long it counts as hung."""
    needs_card: bool = False
    """Whether none of it can run on the CPU."""


@dataclass(kw_only=True)
class Tests(Part):
    __test__ = False
    selection: list[str]
    """pytest's arguments."""

    def arguments(self, run, report):
        options = ["junit_family=xunit1", f"faulthandler_timeout={self.seconds * 0.75}"]  # Figures; a hang's stack.
        return [
            *("-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"),
            *(f"--override-ini={each}" for each in options),
            *self.selection,
        ]

    def read(self, report, output, status):
        result = Result()
        for case in ElementTree.parse(report).iter("testcase"):
            result.notes += [f"{each.get('name')}: {each.get('value')}" for each in case.iter("property")]
            if problems := [*case.iter("failure"), *case.iter("error")]:
                result.failures.append(f"{case.get('name')}: {problems[0].get('message')}")
            elif (skipped := case.find("skipped")) is not None:
                result.skips[skipped.get("message")] += 1
            elif case.get("name"):  # The test that pytest was interrupted in has an empty entry.
                result.passed += 1
        return result


@dataclass(kw_only=True)
class Benchmark(Part):
    command: list[str]
    """It prints its figure last, and exits with an error if that is too low."""

    def arguments(self, run, report):
        return self.command

    def read(self, report, output, status):
        return Result(passed=int(status == 0), notes=output.splitlines()[-1:])


class Suite(Part):
    def arguments(self, run, report):
        adapter = f"tests.on_gpu.adapter:On{run.device.title()}"
        workers = min(4, (os.cpu_count() or 1) // 2)  # Each has a CUDA context, and they take turns on the card.
        return [
            *("-m", "conformance", "run", "--trainer", adapter, "--strict", f"--json={report}", "--timeout=60"),
            *("-n", str(workers if workers > 1 else 0), f"-k={run.checks}"),
        ]

    def read(self, report, output, status):
        saved, result = json.loads(report.read_bytes()), Result()
        for check in saved["results"]:
            if check["status"] == "pass":
                result.passed += 1
            elif check["status"] == "unsupported":
                result.skips[check["message"]] += 1
            else:
                result.failures.append(f"{check['id']}: {check['message']}")
        if not saved["complete"]:
            result.left_out = True
            result.notes.append("Not all checks ran.")
        return result


def _here(name):
    return [f"tests/on_gpu/test_{name}.py"]


_DEVICE_TESTS = [
    *(f"tests/trainer/test_{name}.py" for name in ("devices", "profile_cuda", "side_stream")),
    *("-k", "not (mps or xla or without_nvml)"),  # Those need another device, or the lack of a card.
]
_OVERLAP = ["-m", "tests.benchmarks.overlap", "--more-than", "1.1"]

# One at a time, since some measure the card. The suite is last, and has whatever time is left.
PARTS = [
    Tests("devices", "Accelerators, the profiler's events and the side stream", 90, selection=_DEVICE_TESTS),
    Tests("resume", "A resumed run is bit-equal, from every batch", selection=_here("resume")),
    Tests("16-mixed", "Loss scaling equals a loop written in torch", selection=_here("mixed_precision")),
    Tests("stats", "Logged device stats follow a known allocation", selection=_here("stats")),
    Tests("timing", "Profile rows equal known kernel times", selection=_here("timing")),
    Tests("no-sync", "Logging and `watch` do not wait for the card", selection=_here("no_synchronisation")),
    Tests("watch", "`watch` follows autograd's threads and CUDA graphs", selection=_here("watch")),
    Tests("nccl", "The code for several ranks, on a group of one", 120, selection=_here("process_group")),
    Tests("sharding", "FSDP2 and sharded checkpoints, on a group of one", 120, selection=_here("sharding")),
    Benchmark("overlap", "`overlap_transfer` is over 1.1 times as fast", needs_card=True, command=_OVERLAP),
    Suite("suite", "The conformance suite, with the trainer on the device", float("inf")),
]
