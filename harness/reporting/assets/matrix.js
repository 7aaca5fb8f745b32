// The matrix of ops by target and dtype. It is a single tab stop, and arrow keys move the focus within it.

const COLUMN_COUNT = data.targets.length * data.dtypes.length;

// Render a cell's button. Its status and counts cover all `cellResults`, regardless of the filters.
function renderCell(cellResults, matches) {
  const worstResult = cellResults.reduce((worst, result) => (result.statusIndex < worst.statusIndex ? result : worst));
  const worstCount = cellResults.filter(({ status }) => status === worstResult.status).length;
  const { symbol, className } = STATUS_STYLES[worstResult.status];
  const dialogParams = { op: worstResult.op, dtype: data.dtypes[worstResult.dtypeIndex], on: getTargetLabel(worstResult) };
  const labelParts = [`${Object.values(dialogParams).join(", ")}: ${worstCount} ${worstResult.status} of ${cellResults.length}`];
  const button = createElement("button", { className, tabIndex: -1, onclick: () => openDialog(dialogParams) });
  button.append(`${symbol} ${worstCount}${worstCount < cellResults.length ? `/${cellResults.length}` : ""}`);
  for (const [kind, style] of Object.entries(CHANGE_STYLES)) {
    const changeCount = cellResults.filter(({ changeKind }) => changeKind === kind).length;
    if (!changeCount) continue;
    button.classList.add(style.isFailure ? "failing-change" : "passing-change");
    button.append(createElement("b", {}, `${style.symbol} ${changeCount}`));
    labelParts.push(`${changeCount} ${kind}`);
  }
  const matchCount = cellResults.filter((result) => matches.has(result)).length;
  if (matchCount < cellResults.length) {
    button.append(createElement("small", {}, `${matchCount} match`));
    labelParts.push(`${matchCount} match the filter`);
  }
  button.title = button.ariaLabel = labelParts.join("; ");
  return button;
}

function renderMatrixRow(op, matches) {
  const header = createElement("th", { scope: "row" }, ...op.split(/(?<=_)/).flatMap((part) => [part, createElement("wbr", {})]));
  const resultsByColumn = Map.groupBy(
    resultsByOp.get(op), ({ targetIndex, dtypeIndex }) => targetIndex * data.dtypes.length + dtypeIndex);
  const cells = Array.from({ length: COLUMN_COUNT }, (_, columnIndex) => {
    const cellResults = resultsByColumn.get(columnIndex) ?? [];
    const hasMatch = cellResults.some((result) => matches.has(result));
    const content = hasMatch ? renderCell(cellResults, matches)
      : cellResults.length ? createElement("span", { title: "hidden by the filter" }, "·") : "";
    return createElement("td", { className: columnIndex % data.dtypes.length ? "" : "target-start" }, content);
  });
  return createElement("tr", {}, header, ...cells);
}

function renderMatrixHead() {
  const targetHeaders = data.targets.map(({ label }) =>
    createElement("th", { colSpan: data.dtypes.length, className: "target-start target" }, createElement("span", {}, label)));
  const dtypeHeaders = data.targets.flatMap(() =>
    data.dtypes.map((dtype, index) => createElement("th", { className: index ? "" : "target-start" }, dtype)));
  const targetRow = createElement("tr", {}, createElement("th", {}), ...targetHeaders);
  const dtypeRow = createElement("tr", {}, createElement("th", {}, "op"), ...dtypeHeaders);
  return createElement("thead", {}, targetRow, dtypeRow);
}

function renderMatrix({ matches, ops }) {
  const matrix = getElement("matrix");
  const body = createElement("tbody", {}, ...ops.map((op) => renderMatrixRow(op, matches)));
  const table = createElement("table", {}, renderMatrixHead(), body);
  table.style.setProperty("--column-count", COLUMN_COUNT);
  matrix.classList.toggle("few-dtypes", data.dtypes.length < 3);
  matrix.replaceChildren(table);
  matrix.scrollTop = 0;
  matrix.style.scrollPaddingTop = `${table.tHead.offsetHeight + 4}px`;
  matrix.querySelector("td button")?.setAttribute("tabindex", 0);
  getElement("match-count").value = `${matches.size.toLocaleString("en")} of ${pluralize(results.length, "result")}`;
}

// Return the button that `key` moves the focus to from `currentButton`, if any. Up and Down select
// the button in the adjacent row whose column is closest.
function findNextButton(currentButton, key) {
  const getButtons = (row) => [...row.querySelectorAll("button")];
  const [currentRow, columnIndex] = [currentButton.closest("tr"), currentButton.parentElement.cellIndex];
  const rowButtons = getButtons(currentRow);
  const getDistance = (button) => Math.abs(button.parentElement.cellIndex - columnIndex);
  const findClosestButton = (row) => row && getButtons(row).sort((a, b) => getDistance(a) - getDistance(b))[0];
  return {
    ArrowLeft: rowButtons[rowButtons.indexOf(currentButton) - 1],
    ArrowRight: rowButtons[rowButtons.indexOf(currentButton) + 1],
    Home: rowButtons[0],
    End: rowButtons.at(-1),
    ArrowUp: findClosestButton(currentRow.previousElementSibling),
    ArrowDown: findClosestButton(currentRow.nextElementSibling),
  }[key];
}

getElement("matrix").onkeydown = (event) => {
  if (!/^(Arrow|Home|End)/.test(event.key) || event.altKey || !event.target.matches("button")) return;
  event.preventDefault();
  findNextButton(event.target, event.key)?.focus({ preventScroll: true });
};

getElement("matrix").addEventListener("focusin", ({ target }) => {
  if (!target.matches("button")) return;
  getElement("matrix").querySelector("[tabindex='0']").tabIndex = -1;
  target.tabIndex = 0;
  // The browser's default scroll on focus can leave the button under the sticky headers.
  if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
});
