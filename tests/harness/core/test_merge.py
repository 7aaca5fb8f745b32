"""Merging any partition of a run gives exactly the baseline changes that its parts cover."""

import shutil

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from opparity import Status
from opparity.baseline.changes import ChangeKind, diff_baseline, to_baseline
from opparity.baseline.store import read_baseline, write_target
from opparity.compare.status import Verdict
from opparity.core.items import WorkItem
from opparity.core.merge import merge_runs
from opparity.core.results import Run
from opparity.core.results_file import dump_run, read_run
from opparity.core.settings import CaseQuery
from opparity.core.targets import Target
from opparity.execution.selection import select_cases

FILES, OPS = ("one.py", "two.py", "three.py"), ("x", "y", "z")
TARGETS = (Target(), Target(opset=18))
IDS_BY_FILE = {file: [f"{op}/{file[:-3]}{i}" for op in OPS for i in range(3)] for file in FILES}
ALL_PASSING = {case: Status.PASS for ids in IDS_BY_FILE.values() for case in ids}


def make_run(status_by_id, files, selectors, targets, shard=None):
    """Return the run that `check` would produce. `status_by_id` omits removed cases."""

    def list_file(path):
        return [
            WorkItem(case, path.name, 0, str)
            for case in IDS_BY_FILE[path.name]
            if case in status_by_id
        ]

    selection = select_cases(CaseQuery([*files, *selectors]), list_file).take_shard(shard, *targets)
    results = [
        item.make_result(target, Verdict(status=status_by_id[item.id]))
        for item in selection.items
        for target in targets
    ]
    return Run(results, {}, True, [selection.scope])


@st.composite
def status_maps(draw):
    """Draw each case's status. Case 0 of each op is never removed, so every selector matches."""
    outcomes = st.sampled_from([Status.PASS, Status.PASS, Status.MISMATCH, None])
    cases = {case: Status.PASS if case.endswith("0") else draw(outcomes) for case in ALL_PASSING}
    return {case: status for case, status in cases.items() if status}


@st.composite
def partitions(draw):
    """Draw disjoint commands, each a tuple of files, selectors, targets and a shard count."""
    commands, covered_combinations = [], set()
    for _ in range(draw(st.integers(1, 6))):
        files, ops, targets = (
            draw(st.lists(st.sampled_from(choices), min_size=1, unique=True))
            for choices in (FILES, OPS, TARGETS)
        )
        combinations = {(file, op, target) for file in files for op in ops for target in targets}
        if not combinations & covered_combinations:
            covered_combinations |= combinations
            selectors = [] if len(ops) == len(OPS) else ops
            commands.append((files, selectors, targets, draw(st.integers(1, 4))))
    return commands


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)
@given(status_maps(), partitions(), st.randoms(use_true_random=False))
def test_merged_parts_give_the_baseline_changes_of_the_cases_they_cover(
    cli, tmp_path, status_by_id, partition, rng
):
    baseline = to_baseline(make_run(ALL_PASSING, FILES, [], TARGETS))
    parts = [
        make_run(
            status_by_id,
            files,
            selectors,
            targets,
            (shard_number, shard_count) if shard_count > 1 else None,
        )
        for files, selectors, targets, shard_count in partition
        for shard_number in range(1, shard_count + 1)
    ]
    rng.shuffle(parts)
    covered = {
        (target, case)
        for files, selectors, targets, _ in partition
        for target in targets
        for file in files
        for case in IDS_BY_FILE[file]
        if case[0] in (selectors or OPS)
    }
    expected = {
        (target, case, ChangeKind.REGRESSED if case in status_by_id else ChangeKind.REMOVED)
        for target, case in covered
        if status_by_id.get(case) is not Status.PASS
    }
    paths = [tmp_path / f"{index}.json" for index in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        path.write_text(dump_run(part))
    merged = merge_runs([(path, read_run(path)) for path in paths])
    (tmp_path / "merged.json").write_text(dump_run(merged))
    for run in (merged, read_run(tmp_path / "merged.json")):
        changes = diff_baseline({target: baseline[target] for target in run.targets}, run).changes
        assert run.complete
        assert {(change.target, change.case, change.kind) for change in changes} == expected

    shutil.rmtree(tmp_path / "b", ignore_errors=True)
    for target, target_baseline in baseline.items():
        write_target(tmp_path / "b", target, target_baseline)
    cli("accept", *paths, "--baseline=b", "--allow-regressions", "--remove-gone")
    for target, target_baseline in read_baseline(tmp_path / "b").items():
        expected_statuses = {
            case: status_by_id.get(case) if (target, case) in covered else Status.PASS
            for case in ALL_PASSING
        }
        assert target_baseline.statuses == {
            case: status for case, status in expected_statuses.items() if status
        }
