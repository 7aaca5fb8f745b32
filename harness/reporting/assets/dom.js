// DOM and text helpers. Text is always inserted as text nodes, so it is never parsed as HTML.

const getElement = (id) => document.getElementById(id);
const pluralize = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Split `text` into strings and, for each span between backticks, a <code> element.
function renderInlineCode(text) {
  return text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
}

function renderCopyableCode(text) {
  const code = createElement("code", {}, text);
  const button = createElement("button", {}, "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(code);
    // navigator.clipboard is undefined outside a secure context.
    await (navigator.clipboard?.writeText(text) ?? document.execCommand("copy"));
    button.textContent = "Copied";
  };
  return createElement("div", { className: "command" }, code, button);
}

// Append the first `initialCount` items to `container`, and return their elements. If more remain,
// add a button that appends the next `pageSize` items and focuses the first of them.
function appendPaginated(container, items, renderItem, initialCount, pageSize = 50) {
  const elements = items.slice(0, initialCount).map(renderItem);
  container.append(...elements);
  if (items.length > initialCount) {
    const moreButton = createElement("button", {}, `Show more (${items.length - initialCount} left)`);
    moreButton.onclick = () => {
      moreButton.remove();
      appendPaginated(container, items.slice(initialCount), renderItem, pageSize)[0].focus();
    };
    container.append(moreButton);
  }
  return elements;
}
