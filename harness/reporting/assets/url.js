// The view state, which is stored in the URL fragment so that a link restores it.
//
// `q` and `status` are the filters. The other parameters select the dialog's content: a matrix cell
// (`op`, `dtype`, `on`), a case (`case`, `on`) or a group (`cause`), where `on` is a target label.
// Users save these links, so the parameter names must not change.

const getView = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function formatFragment(view) {
  return `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
}

function getFilters() {
  const { q, status } = getView();
  return { q, status };
}

// Create a link that opens the dialog. It has an href so that it can be copied or opened in a new tab.
function createDialogLink(dialogParams, properties, ...children) {
  const anchor = createElement("a", { href: formatFragment(dialogParams), ...properties }, ...children);
  anchor.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    openDialog(dialogParams);
  };
  return anchor;
}

// Navigation within an open dialog replaces the history entry, so that Back always closes the dialog.
function openDialog(dialogParams) {
  const fragment = formatFragment({ ...getFilters(), ...dialogParams });
  if (getElement("cases").open) history.replaceState(history.state, "", fragment);
  else history.pushState({ isPushedByDialog: true }, "", fragment);
  renderView();
}

function closeDialog() {
  if (history.state?.isPushedByDialog) return history.back();
  history.replaceState(null, "", formatFragment(getFilters()));
  renderView();
}
