// The sections around the matrix: the scanned model, the groups by cause, and the legend.

function renderFailingCall(result) {
  const sourceLocation = createElement("strong", {}, result.sourceLocation ?? "");
  return createElement("li", { tabIndex: -1 }, renderBadge(result.status), sourceLocation, " ", createCaseLink(result, result.id));
}

function renderLayerError([layer, snr, nodes]) {
  const nodeNames = createElement("code", {}, JSON.stringify(nodes));
  return createElement("li", { tabIndex: -1 }, createElement("strong", {}, layer), ` ${snr.toFixed(1)} dB `, nodeNames);
}

function renderModelSection({ row: rowIndex, detail, fix, hasNoFix, layers, layerErrors, float32Nodes }) {
  const modelResult = results[rowIndex];
  const statusLink = createCaseLink(modelResult, renderBadge(modelResult.status));
  const section = createElement("section", {}, createElement("h2", {}, `The whole model on ${getTargetLabel(modelResult)}: `, statusLink));
  section.append(createElement("p", {}, ...renderInlineCode(detail)));
  if (modelResult.sourceLocation) {
    const label = layerErrors.length ? "The largest error is added at " : "The first failure is at ";
    section.append(createElement("p", {}, label, createElement("strong", {}, modelResult.sourceLocation)));
  }
  if (fix) section.append(createElement("h3", {}, "Fix (verified on all inputs)"), renderCopyableCode(fix));
  if (float32Nodes.length) {
    section.append(createElement("h3", {}, "Keep these nodes in float32 (verified strictly)"), renderCopyableCode(JSON.stringify(float32Nodes)));
  }
  if (layerErrors.length) {
    const list = createElement("ol", {});
    section.append(createElement("h3", {}, "Layers that add the most error, with their nodes"), list, plotAddedErrors(layerErrors));
    appendPaginated(list, layerErrors.toSorted((a, b) => a[1] - b[1]), renderLayerError, 5);
  }
  if (hasNoFix) section.append(createElement("p", {}, ...renderInlineCode("Neither the repairs nor `optimize=False` fix it.")));
  const failingCalls = results.filter(
    (result) => result !== modelResult && result.targetIndex === modelResult.targetIndex && isFailing(result));
  if (failingCalls.length) {
    section.append(createElement("h3", {}, "Layers that fail when exported alone"), createElement("ul", {}));
    appendPaginated(section.lastChild, failingCalls.sort(compareResults), renderFailingCall, 8);
  }
  if (layers.length) section.append(plotErrorByLayer(layers));
  return section;
}

function renderGroupLink(group) {
  const groupResults = group.rows.map((rowIndex) => results[rowIndex]);
  const ops = [...new Set(groupResults.map((result) => result.op))];
  const opsText = `${ops.slice(0, 3).join(", ")}${ops.length > 3 ? ` and ${ops.length - 3} more` : ""}`;
  const badge = createElement("span", { className: `badge ${STATUS_STYLES[groupResults[0].status].className}` }, group.title);
  const cause = createElement("span", {}, ...renderInlineCode(group.cause));
  const countLabel = createElement("span", { className: "muted" }, `${pluralize(groupResults.length, "result")} of ${opsText}`);
  return createDialogLink({ cause: formatGroupLabel(group) }, { className: "cause" }, badge, cause, countLabel);
}

function renderSummary() {
  getElement("models").append(...data.models.map(renderModelSection));
  // For a scan with no baseline changes, the model section already lists the failures.
  getElement("changes").hidden = !data.groups.length || (data.models.length > 0 && !Object.keys(data.changes).length);
  appendPaginated(getElement("changes").querySelector("div"), data.groups, renderGroupLink, 5);
  getElement("accept")?.append(renderCopyableCode(getElement("accept").dataset.command));
}

const presentStatuses = data.statuses.filter((status) => results.some((result) => result.status === status));
// "gone" is excluded because it is also a status.
const presentChangeKinds = Object.keys(CHANGE_STYLES).filter(
  (kind) => kind !== "gone" && results.some(({ changeKind }) => changeKind === kind));

function renderLegend() {
  const renderEntry = (term, description) => [createElement("dt", {}, term), createElement("dd", {}, description)];
  getElement("legend").lastElementChild.append(
    ...presentStatuses.flatMap((status) => renderEntry(renderBadge(status), STATUS_STYLES[status].description)),
    ...presentChangeKinds.flatMap((kind) => renderEntry(`${CHANGE_STYLES[kind].symbol} ${kind}`, CHANGE_STYLES[kind].description)),
  );
}
