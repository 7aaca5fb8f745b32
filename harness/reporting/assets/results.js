// The results, decoded from the data that page_data.py embeds in the page.

const compressedData = Uint8Array.from(atob(getElement("data").textContent), (character) => character.charCodeAt(0));
const data = await new Response(new Blob([compressedData]).stream().pipeThrough(new DecompressionStream("gzip"))).json();

// Each status has a symbol, so that color is not the only way to tell statuses apart.
const STATUS_STYLES = {
  "mismatch": { symbol: "≠", className: "failure", description: "the ONNX output differs from eager torch" },
  "crash": { symbol: "☠", className: "failure", description: "the process crashed" },
  "timeout": { symbol: "∞", className: "failure", description: "a stage exceeded the timeout" },
  "bad-case": { symbol: "?", className: "failure", description: "eager torch gives no usable reference output" },
  "gone": { symbol: "−", className: "failure", description: "the case is in the baseline but not in this run" },
  "invalid-model": { symbol: "✗", className: "warning", description: "the exported model is not valid ONNX" },
  "runtime-error": { symbol: "R!", className: "warning", description: "the runtime failed on the model" },
  "export-error": { symbol: "E!", className: "warning", description: "the exporter raised an error" },
  "export-unsupported": { symbol: "E", className: "unsupported", description: "the exporter has no translation" },
  "runtime-unsupported": { symbol: "R", className: "unsupported", description: "the runtime has no kernel" },
  "tolerated": { symbol: "≈", className: "success", description: "the output differs by rounding, or the call fails only when exported alone" },
  "pass": { symbol: "✓", className: "success", description: "the ONNX output matches eager torch" },
};

// The kinds of change against a baseline, in order of decreasing severity.
const CHANGE_STYLES = {
  "regressed": { symbol: "▼", isFailure: true, description: "the status changed to one other than pass" },
  "new and failing": { symbol: "+!", isFailure: true, description: "the case is not in the baseline, and fails" },
  "gone": { symbol: "−", isFailure: true },
  "fixed": { symbol: "▲", description: "the status changed to pass" },
  "new and passing": { symbol: "+", description: "the case is not in the baseline, and does not fail" },
};

// data.statuses is in order of decreasing severity, so a lower statusIndex is more severe.
const results = data.rows.map(([caseIndex, targetIndex, statusIndex, detailIndex, commandIndex], rowIndex) => {
  const [id, op, dtypeIndex] = data.cases[caseIndex];
  const [changeKind, changeSummary] = data.changes[rowIndex] ?? [];
  return {
    id, op, dtypeIndex, targetIndex, statusIndex, changeKind, changeSummary,
    status: data.statuses[statusIndex],
    detail: data.texts[detailIndex],
    command: data.texts[commandIndex],
    plot: data.plots[rowIndex],
    sourceLocation: data.locations[rowIndex],
  };
});

const resultsByCase = Map.groupBy(results, (result) => result.id);
const resultsByOp = Map.groupBy(results, (result) => result.op);

const isFailing = (result) => STATUS_STYLES[result.status].className !== "success";
const getTargetLabel = (result) => data.targets[result.targetIndex].label;

// Sort comparator: changed results first, then in order of decreasing severity.
const compareResults = (a, b) => Boolean(b.changeKind) - Boolean(a.changeKind) || a.statusIndex - b.statusIndex;

function renderBadge(status) {
  const { symbol, className } = STATUS_STYLES[status];
  return createElement("span", { className: `badge ${className}` }, `${symbol} ${status}`);
}
