"""Throughput of `opparity check` against plain_loop.py, as whole processes without caches."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import click
from measure import OPPARITY, measure_command, time_command

BENCHMARK_DIRECTORY = Path(__file__).parent
LOOP_STATUSES = {
    "export-unsupported": "no model",
    "export-error": "no model",
    "runtime-unsupported": "does not run",
    "runtime-error": "does not run",
}


@click.command()
@click.argument("suite", type=click.Choice(["documented", "small", "mixed", "opinfo"]))
@click.option("--every", default=1, help="Run the loop on every Nth case and extrapolate.")
def main(suite, every):
    case_file = BENCHMARK_DIRECTORY / f"{suite}_cases.py"
    with tempfile.TemporaryDirectory() as directory:
        opparity_file, loop_file = Path(directory, "opparity.json"), Path(directory, "loop.json")
        case_arguments = ["--suite=documented"] if suite == "documented" else [case_file]
        check_command = (*OPPARITY, "check", *case_arguments, "--json", opparity_file)
        peak_mb = measure_command(*check_command).peak_mb
        # Timing noise affects a short run far more than the loop, so use the median of three.
        opparity_seconds = [time_command(*check_command) for _ in range(3)]
        loop_seconds = time_command(
            sys.executable, BENCHMARK_DIRECTORY / "plain_loop.py", case_file, loop_file, every
        )
        rows = json.loads(opparity_file.read_text())["results"]
        statuses = {row["case"]: LOOP_STATUSES.get(row["status"], row["status"]) for row in rows}
        loop_results = json.loads(loop_file.read_text())
    pairs = {
        case: (statuses[case], loop_status)
        for case, loop_status in loop_results["statuses"].items()
    }
    if differing := {case: pair for case, pair in pairs.items() if pair[0] != pair[1]}:
        raise SystemExit(f"the statuses differ (opparity, plain loop): {differing}")
    scaled_loop_seconds = (
        loop_seconds
        + (len(statuses) - len(loop_results["statuses"])) * loop_results["seconds_per_case"]
    )
    formatted_seconds = ", ".join(f"{seconds:.2f}" for seconds in opparity_seconds)
    print(
        f"opparity: {formatted_seconds} s for {len(statuses)} cases, "
        f"at most {peak_mb:.0f} MB per process"
    )
    print(
        f"plain loop: {scaled_loop_seconds:.1f} s, "
        f"with the same statuses on {len(loop_results['statuses'])} cases"
    )
    print(
        f"{scaled_loop_seconds / median(opparity_seconds):.1f} times the loop's throughput, "
        "by the median"
    )


main()
