// Filtering of results by the search query. A result must match every term of the query.

// Map AvgPool2d, avg_pool2d and torch.nn.functional.avg_pool2d to the same string.
const normalizeOpName = (name) => name.toLowerCase().split(".").at(-1).replace(/[_()]/g, "");
const NORMALIZED_OP_NAMES = new Map([...resultsByOp.keys()].map((op) => [op, normalizeOpName(op)]));

// Split `query` into lowercase terms, dropping quotes and a leading "opparity COMMAND".
function parseQuery(query) {
  const terms = query.toLowerCase().replace(/^\s*opparity \w+/, "").split(/\s+/);
  return terms.map((term) => term.replace(/^['"]|['"]$/g, "")).filter(Boolean);
}

function compileGlob(pattern) {
  const escaped = pattern.replace(/[.+^${}()|[\]\\]/g, "\\$&");
  return new RegExp(`^${escaped.replaceAll("*", ".*").replaceAll("?", ".")}$`, "i");
}

const parseKeyValuePairs = (text) => text.split(",").filter(Boolean).map((pair) => pair.split("="));

// Return a predicate for a command-line selector: an op glob, then key=value pairs of a case id.
function buildSelectorPredicate(selector) {
  const [opGlob, paramsText = ""] = selector.includes("/") || !selector.includes("=") ? selector.split("/") : ["*", selector];
  const opPattern = compileGlob(opGlob);
  const paramPatterns = parseKeyValuePairs(paramsText).map(([key, value]) => [key, compileGlob(value || "*")]);
  return ({ id, op }) => {
    if (!opPattern.test(op)) return false;
    const params = new Map(parseKeyValuePairs(id.slice(op.length + 1)));
    return paramPatterns.every(([key, pattern]) => params.has(key) && pattern.test(params.get(key) ?? ""));
  };
}

// Return a predicate for one search term. A term that names an op, dtype, status, change kind or
// target matches only that field, so "float32" does not match the note "float16 ran in float32".
// Any other term is tried as a selector, and then as a substring of the op, id, status or detail.
function buildTermPredicate(term) {
  const matchingOps = new Set(
    [...NORMALIZED_OP_NAMES].filter(([, name]) => name.includes(normalizeOpName(term) || term)).map(([op]) => op));
  const matchesOp = ({ op }) => matchingOps.has(op);
  const dtype = Object.keys(data.dtypeNames).find(
    (shortName) => [shortName, data.dtypeNames[shortName]].includes(term.replace("torch.", "")));
  const targetMask = data.targets.map(({ searchTerms }) => searchTerms.some((name) => name.toLowerCase() === term));
  const fieldPredicates = [
    [...NORMALIZED_OP_NAMES.values()].includes(normalizeOpName(term)) && matchesOp,
    dtype && (({ id, dtypeIndex }) => (data.dtypes[dtypeIndex] === "any" ? id.includes(term) : data.dtypes[dtypeIndex] === dtype)),
    data.statuses.includes(term) && (({ status }) => status === term),
    term === "failing" && isFailing,
    ["regressed", "fixed", "new"].includes(term) && (({ changeKind }) => changeKind?.startsWith(term)),
    targetMask.includes(true) && (({ targetIndex }) => targetMask[targetIndex]),
  ].filter(Boolean);
  if (fieldPredicates.length) return (result) => fieldPredicates.some((predicate) => predicate(result));
  const selectorPredicate = /[/*=]/.test(term) && buildSelectorPredicate(term);
  if (selectorPredicate && results.some(selectorPredicate)) return selectorPredicate;
  return (result) => matchesOp(result) || `${result.id} ${result.status} ${result.detail}`.toLowerCase().includes(term);
}

// Return the set of results that match a view's filters, and their ops. Ops that the query names
// exactly come first.
function filterResults({ q: query = "", status = "" }) {
  const terms = parseQuery(query);
  const exactId = [query.trim(), query.trim().slice(1, -1)].find((id) => id.includes("/") && resultsByCase.has(id));
  const predicates = exactId ? [({ id }) => id === exactId] : terms.map(buildTermPredicate);
  if (status) predicates.push((result) => [result.status, result.changeKind, isFailing(result) && "failing"].includes(status));
  const matches = new Set(results.filter((result) => predicates.every((predicate) => predicate(result))));
  const isNamedInQuery = (op) => terms.map(normalizeOpName).includes(NORMALIZED_OP_NAMES.get(op));
  const ops = [...new Set([...matches].map((result) => result.op))].sort();
  return { matches, ops: ops.sort((a, b) => isNamedInQuery(b) - isNamedInQuery(a)) };
}
