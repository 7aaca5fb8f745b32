// SVG error plots. Each plot function returns a <figure>.

function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function createFigure(width, height, shapes, caption) {
  const svg = createSvgElement("svg", { viewBox: `0 0 ${width} ${height}`, width, role: "img", "aria-label": caption }, ...shapes);
  return createElement("figure", {}, svg, createElement("figcaption", { className: "muted" }, caption));
}

// Return at most `tickCount` evenly spaced integers from 0 to `max`, including both ends.
function getTickIndices(max, tickCount) {
  return [...new Set(Array.from({ length: tickCount }, (_, i) => Math.round((i * max) / (tickCount - 1))))];
}

// Plot errors on a logarithmic y axis, with an extra row below for 0 and one above for non-finite
// errors. Each point has an x-axis `label`, an `error`, a `tooltip` and an `isFailure` flag.
function plotErrors(points, { width, nonFiniteLabel, tickCount, caption }) {
  const [left, bottom] = [58, 140];
  const logErrors = points.filter(({ error }) => error > 0 && Number.isFinite(error)).map(({ error }) => Math.log10(error));
  const [minExponent, maxExponent] = [Math.floor(Math.min(...logErrors)), Math.ceil(Math.max(...logErrors) + 1e-9)];
  const getX = (index) => left + 12 + ((width - left - 26) * index) / Math.max(points.length - 1, 1);
  const getY = (logError) => bottom - 28 - (80 * (logError - minExponent)) / (maxExponent - minExponent);
  const createYTick = (y, label) => [
    createSvgElement("line", { class: "grid", x1: left, x2: width - 2, y1: y, y2: y }),
    createSvgElement("text", { x: left - 4, y: y + 3, "text-anchor": "end" }, label),
  ];
  const exponents = logErrors.length ? getTickIndices(maxExponent - minExponent, 5).map((offset) => minExponent + offset) : [];
  const xTicks = getTickIndices(points.length - 1, tickCount).flatMap((index) => {
    const [x, { label }] = [getX(index), points[index]];
    const truncatedLabel = label.length > 16 ? `…${label.slice(-15)}` : label;
    return [
      createSvgElement("line", { class: "grid", x1: x, x2: x, y1: 4, y2: bottom }),
      createSvgElement("text", { transform: `translate(${x + 3} ${bottom + 9}) rotate(-35)`, "text-anchor": "end" }, truncatedLabel),
    ];
  });
  const markers = points.map(({ error, isFailure, tooltip }, index) => {
    const x = getX(index);
    const y = error === 0 ? bottom - 8 : Number.isFinite(error) ? getY(Math.log10(error)) : 12;
    const title = createSvgElement("title", {}, tooltip);
    return isFailure ? createSvgElement("rect", { class: "failure-marker", x: x - 3.5, y: y - 3.5, width: 7, height: 7 }, title)
      : createSvgElement("circle", { cx: x, cy: y, r: 2.5 }, title);
  });
  const yTicks = [
    ...createYTick(12, nonFiniteLabel),
    ...exponents.flatMap((exponent) => createYTick(getY(exponent), `1e${exponent}`)),
    ...createYTick(bottom - 8, "0"),
  ];
  const maxLabelLength = Math.min(16, Math.max(...points.map(({ label }) => label.length)));
  return createFigure(width, bottom + 16 + 3.4 * maxLabelLength, [...yTicks, ...xTicks, ...markers], caption);
}

// The x axis is the inputs' sort order, because their values include NaN and span hundreds of orders of magnitude.
function plotErrorByInput({ inputs, errors }) {
  const points = errors.map((errorText, index) => ({
    label: inputs[index],
    error: Number(errorText),
    isFailure: Number(errorText) !== 0,
    tooltip: `input ${inputs[index]}: error ${errorText}`,
  }));
  const caption = "Error against the first input, in sorted order. Squares are mismatches; elements within tolerance are drawn at 0.";
  return plotErrors(points, { width: 350, nonFiniteLabel: "NaN, inf", tickCount: 7, caption });
}

function plotErrorByLayer(layers) {
  const points = layers.map(([label, status, error]) => {
    const isFailure = isFailing({ status });
    const tooltip = `${label}: ${status}, largest finite error ${error ?? "unknown"}`;
    // A failing layer with no finite error belongs in the non-finite row, not at 0.
    return { label, isFailure, tooltip, error: isFailure && !error ? NaN : error ?? NaN };
  });
  const width = Math.min(900, getElement("models").clientWidth);
  const caption = "The largest error of each layer's direct calls on eager's inputs, in execution order. Squares are failures. The top row holds layers with a NaN or infinity mismatch, or with no result.";
  return plotErrors(points, { width, nonFiniteLabel: "not finite", tickCount: Math.floor(width / 45), caption });
}

// Plot each layer's SNR as a relative RMS error, so that the worst layer is the highest point.
function plotAddedErrors(layerErrors) {
  const minSnr = Math.min(...layerErrors.map(([, snr]) => snr));
  const points = layerErrors.map(([label, snr]) => ({
    label,
    error: snr >= 120 ? 0 : 10 ** (-snr / 20),
    isFailure: snr === minSnr,
    tooltip: `${label}: SNR ${snr} dB`,
  }));
  const width = Math.min(900, getElement("models").clientWidth);
  const caption = "The relative RMS error that each layer adds, in execution order. The square is the worst layer. Errors below 1e-6 are drawn at 0.";
  return plotErrors(points, { width, nonFiniteLabel: "not finite", tickCount: Math.floor(width / 45), caption });
}

// Plot the mismatches in one `rowCount` by `columnCount` plane of an output. `map` has one string per
// row of cells, with "x" for a cell that contains a mismatch.
function plotErrorMap({ map, plane, rows: rowCount = map.length, columns: columnCount = map[0].length }) {
  const [left, top] = [34, 16];
  const cellSize = Math.min(16, 300 / map[0].length, 128 / map.length);
  const cells = map.flatMap((row, rowIndex) => [...row].map((character, columnIndex) => createSvgElement("rect", {
    class: character === "x" ? "failure-marker" : "grid",
    x: left + columnIndex * cellSize, y: top + rowIndex * cellSize, width: cellSize - 1, height: cellSize - 1,
  })));
  // A cell may cover several elements, and is labeled with the index of the first.
  const formatTickLabel = (cellIndex, cellCount, elementCount) => String(Math.ceil((cellIndex * elementCount) / cellCount));
  const xTicks = getTickIndices(map[0].length - 1, 6).map((cellIndex) => createSvgElement(
    "text", { x: left + (cellIndex + 0.5) * cellSize, y: top - 4, "text-anchor": "middle" },
    formatTickLabel(cellIndex, map[0].length, columnCount)));
  const yTicks = getTickIndices(map.length - 1, 5).map((cellIndex) => createSvgElement(
    "text", { x: left - 4, y: top + (cellIndex + 0.5) * cellSize + 3, "text-anchor": "end" },
    formatTickLabel(cellIndex, map.length, rowCount)));
  const caption = `Mismatch positions in output${plane}. Filled cells contain a mismatch.`;
  return createFigure(350, top + map.length * cellSize + 2, [...cells, ...xTicks, ...yTicks], caption);
}
