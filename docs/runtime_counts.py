"""Print docs/runtime_counts.json, summarizing a results file. `make support` runs this."""

import json
import sys
from collections import defaultdict
from pathlib import Path

OUTCOME_BY_STATUS = {"pass": "pass", "tolerated": "pass", "mismatch": "mismatch"}
"""The keys of the JSON file. Every other status has the key `error`."""

run = json.loads(Path(sys.argv[1]).read_text())
counts = defaultdict(lambda: defaultdict(lambda: {"pass": 0, "mismatch": 0, "error": 0}))
for result in run["results"]:
    outcome = OUTCOME_BY_STATUS.get(result["status"], "error")
    counts[result["op"]][f"{result['runtime']} {result['exporter']}"][outcome] += 1

lines = (f"{json.dumps(op)}: {json.dumps(counts[op], sort_keys=True)}" for op in sorted(counts))
print(f'{{"environment": {json.dumps(run["environment"])}, "ops": {{')
print(",\n".join(lines), "}}", sep="\n")
