"""`python -m benchmarks [GROUP ...]`: run each group in a separate process, and print the results as tables."""

import argparse
import dataclasses
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import Measurement, format_report, format_result
from benchmarks.timing import MAXRSS_PER_GIGABYTE, Result

# Lazy, so that a group's peak memory includes only the modules that it uses.
lazy from benchmarks.avx2 import get_avx2_variables

GROUPS = (
    *("kernels.replay", "kernels.gradient", "kernels.head", "kernels.actor", "interfaces.bulk", "interfaces.stream"),
    *("scale.pure_fold", "scale.replay", "scale.fit", "reading.speed", "reading.memory", "feeds.board"),
    *("features.targets", "features.tools", "features.commands"),
    *("processes.startup", "processes.month", "processes.example", "processes.montevideo", "processes.new_york"),
)
"""The group `module.name` is the generator `benchmark_name` in `module`."""

REAL_DATA_GROUPS = ("feeds.board", "processes.montevideo", "processes.new_york")


def get_peak_gigabytes() -> float:
    """Return the peak resident memory of this process, including any peer library, or of its largest child."""
    scopes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return max(resource.getrusage(scope).ru_maxrss for scope in scopes) / MAXRSS_PER_GIGABYTE


def run_group(group: str, record_path: Path) -> None:
    """Run `group` in this process. Append each result to `record_path` as a JSON line, and print it to stderr."""
    module_name, name = group.split(".")
    for result in getattr(importlib.import_module(f"benchmarks.{module_name}"), f"benchmark_{name}")():
        peak_gigabytes = get_peak_gigabytes()
        print(format_result(result, peak_gigabytes), file=sys.stderr, flush=True)
        with record_path.open("a") as record_file:
            print(json.dumps([dataclasses.asdict(result), peak_gigabytes]), file=record_file)


def run_groups_in_subprocesses(groups: list[str], variables: dict[str, str]) -> tuple[list[Measurement], int]:
    """Run `groups` with additional environment `variables`, and return the results and the failed group count."""
    failure_count = 0
    with tempfile.TemporaryDirectory() as directory:
        record_path = Path(directory, "results")
        record_path.touch()
        for group in groups:
            if group in REAL_DATA_GROUPS and not os.environ.get("TINYMESH_DATA"):
                print(f"{group}: skipped, as TINYMESH_DATA is not set", file=sys.stderr)
                continue
            command = [sys.executable, "-m", "benchmarks", "--record", str(record_path), group]
            if subprocess.run(command, env=os.environ | variables, check=False).returncode != 0:
                failure_count += 1
        records = map(json.loads, record_path.read_text().splitlines())
    return [(Result(**fields), peak_gigabytes) for fields, peak_gigabytes in records], failure_count


def create_parser() -> argparse.ArgumentParser:
    """Return the command line parser."""
    parser = argparse.ArgumentParser("python -m benchmarks", epilog=f"The groups are {', '.join(GROUPS)}.")
    parser.add_argument("patterns", nargs="*", metavar="GROUP", help="a substring of a group's name")
    parser.add_argument("--json", type=Path, metavar="FILE", help='write a list of {"work", "ours", "peer"} in seconds')
    parser.add_argument("--avx2", action="store_true", help="restrict tinymesh, PyTorch and JAX to AVX2")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    return parser


def main() -> int:
    """Run the groups whose names contain an argument, or all groups, and return the number that failed."""
    parser = create_parser()
    options = parser.parse_args()
    if options.record:
        run_group(options.patterns[0], options.record)
        return 0
    for pattern in options.patterns:
        if not any(pattern in group for group in GROUPS):
            parser.error(f"no group's name contains {pattern!r}; the groups are {', '.join(GROUPS)}")
    groups = [group for group in GROUPS if any(pattern in group for pattern in options.patterns or [""])]
    measurements, failure_count = run_groups_in_subprocesses(groups, get_avx2_variables() if options.avx2 else {})
    print(*format_report(measurements), sep="\n")
    if options.json:
        rows = [
            {"work": result.name, "ours": result.seconds, "peer": result.peer_seconds} for result, _ in measurements
        ]
        options.json.write_text(json.dumps(rows, indent=1) + "\n")
    return failure_count


raise SystemExit(main())
