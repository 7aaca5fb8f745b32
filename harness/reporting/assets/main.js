// Entry point: render the view that the URL describes, on load and whenever the URL changes.

// The result of filterResults for the current filters, with their URL fragment as `key`.
let filterState = { key: null };

function renderView() {
  const view = getView();
  const key = formatFragment(getFilters());
  getElement("search").value = view.q ?? "";
  getElement("status").value = view.status ?? "";
  // Render the matrix only if the filters changed. Rendering resets its scroll position, and removes
  // the button to which a closing dialog returns the focus.
  if (key !== filterState.key) {
    filterState = { key, ...filterResults(view) };
    renderMatrix(filterState);
  }
  renderDialog(view, filterState.matches);
}

const statusOptions = ["failing", ...presentChangeKinds, ...presentStatuses];
getElement("status").append(new Option("any", ""), ...statusOptions.map((label) => new Option(label)));
getElement("filters").onsubmit = (event) => event.preventDefault();
getElement("filters").oninput = () => {
  history.replaceState(null, "", formatFragment({ q: getElement("search").value, status: getElement("status").value }));
  renderView();
};
getElement("close").onclick = closeDialog;
getElement("cases").oncancel = (event) => {
  event.preventDefault();
  closeDialog();
};
addEventListener("popstate", renderView);

renderSummary();
renderLegend();
// Keep the matrix at its unfiltered height, so that the layout does not shift while the user types.
filterState = { key: "#", ...filterResults({}) };
renderMatrix(filterState);
getElement("matrix").style.minHeight = `min(80vh, ${getElement("matrix").offsetHeight}px)`;
renderView();
