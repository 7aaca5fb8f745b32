// The dialog, which shows one card per result.

function createCaseLink(result, ...children) {
  return createDialogLink({ case: result.id, on: getTargetLabel(result) }, {}, ...children);
}

function formatRerunCommand({ command, id }) {
  return `${command}${id.startsWith("-") ? " --" : ""} '${id.replaceAll("'", "'\\''")}'`;
}

function renderCard(result) {
  const heading = createElement("h3", {}, renderBadge(result.status), createCaseLink(result, result.id));
  const card = createElement("article", { tabIndex: -1 }, heading);
  const changeSuffix = result.changeKind ? `: ${result.changeKind} (${result.changeSummary})` : "";
  card.append(createElement("p", { className: result.changeKind ? "change" : "muted" }, `On ${getTargetLabel(result)}${changeSuffix}`));
  card.append(createElement("p", { className: "detail" }, ...renderInlineCode(result.detail)));
  if (result.plot) card.append(result.plot.map ? plotErrorMap(result.plot) : plotErrorByInput(result.plot));
  const otherResults = resultsByCase.get(result.id).filter((other) => other !== result);
  if (otherResults.length) {
    const links = otherResults.map((other) => createCaseLink(other, `${getTargetLabel(other)} `, renderBadge(other.status)));
    card.append(createElement("p", { className: "other-targets muted" }, "On the other targets: ", ...links));
  }
  if (result.command) card.append(renderCopyableCode(formatRerunCommand(result)));
  return card;
}

// The label is also the value of the URL parameter `cause`.
const formatGroupLabel = ({ title, cause }) => [title, cause].filter(Boolean).join(" - ");

// Return the dialog's title and results for `view`. For a matrix cell, the results that are not in
// `matches` are returned separately as `hidden`.
function getDialogContent(view, matches) {
  const isOnTarget = (result) => getTargetLabel(result) === view.on;
  if (view.case) return { title: view.case, visible: (resultsByCase.get(view.case) ?? []).filter(isOnTarget) };
  if (view.cause) {
    const group = data.groups.find((candidate) => formatGroupLabel(candidate) === view.cause);
    return { title: view.cause, visible: group?.rows.map((rowIndex) => results[rowIndex]) ?? [] };
  }
  const cellResults = (resultsByOp.get(view.op) ?? []).filter(
    (result) => isOnTarget(result) && data.dtypes[result.dtypeIndex] === view.dtype);
  const { visible = [], hidden } = Object.groupBy(
    cellResults.sort(compareResults), (result) => (matches.has(result) ? "visible" : "hidden"));
  return { title: `${view.op}, ${view.dtype}, ${view.on}`, visible, hidden };
}

function renderDialog(view, matches) {
  const dialog = getElement("cases");
  if (!(view.case || view.cause || view.op)) return dialog.close();
  const { title, visible, hidden } = getDialogContent(view, matches);
  const container = dialog.lastElementChild;
  getElement("cases-title").textContent = title;
  container.replaceChildren();
  if (hidden) {
    const clearButton = createElement("button", { onclick: () => openDialog({ ...view, q: "", status: "" }) }, "Clear the filter");
    const message = `The filter hides ${pluralize(hidden.length, "more case")} here, of which ${hidden.filter(isFailing).length} fail. `;
    container.append(createElement("p", { className: "change" }, message, clearButton));
  } else if (!visible.length) {
    container.append(createElement("p", {}, "This report has no such result."));
  }
  appendPaginated(container, visible, renderCard, 50);
  dialog.showModal();
  container.scrollTop = 0;
  getElement("close").focus();
}
