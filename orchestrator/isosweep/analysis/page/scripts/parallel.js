// Draws the parallel coordinates as SVG. Plotly's own need WebGL and eval, which this page goes without.

const PARALLEL = { height: 380, top: 44, length: 284, left: 72, right: 84, minSpacing: 112 };
const MAX_LINES = 2000;
const MIN_DRAG = 0.015;

const toPixel = (position) => PARALLEL.top + (1 - position) * PARALLEL.length;

function drawParallel(trials, rows) {
  const axes = parallelColumns(trials).map(makeAxis);
  byId("parallel-section").hidden = axes.length < 2;
  if (axes.length < 2) return;
  const margins = PARALLEL.left + PARALLEL.right;
  const spacing = Math.max(PARALLEL.minSpacing, (byId("parallel").clientWidth - margins) / (axes.length - 1));
  axes.forEach((axis, at) => (axis.x = Math.floor(PARALLEL.left + at * spacing)));

  const svg = svgElement("svg", { width: axes.at(-1).x + PARALLEL.right, height: PARALLEL.height, role: "img" });
  svg.setAttribute("aria-label", "Parallel coordinates of the trials");
  svg.append(
    parallelLines(trials, rows, axes),
    ...axes.map((axis) => parallelAxis(axis, spacing, axis === axes.at(-1))),
  );
  if (axes.at(-1).column === trials.objective) svg.append(colourKey(trials, axes.at(-1)));
  byId("parallel").replaceChildren(svg);
}

/** Return the table's parameters that vary, any ladder's budget, the metrics that were added, and the objective. */
function parallelColumns(trials) {
  const isWanted = (column) =>
    column.kind === "param" ? true : column.key === "trial:budget" || choices.columns.get(column.key);
  const varies = (column) => column.values.some((value) => value !== column.values[0]);
  const columns = trials.shownColumns.filter(
    (column) => column !== trials.objective && isWanted(column) && varies(column),
  );
  return trials.objective.values.some(isNumber) ? [...columns, trials.objective] : columns;
}

function parallelLines(trials, rows, axes) {
  const outline = (row) =>
    `M${axes.map((axis) => `${axis.x} ${toPixel(axis.position(axis.column.values[row])).toFixed(1)}`).join("L")}`;
  const shown = new Set(rows);
  const others = trials.rows.filter((row) => !shown.has(row)).slice(0, MAX_LINES);
  const group = svgElement("g", {}, svgElement("path", { d: others.map(outline).join(""), stroke: "#eceef2" }));

  const opacity = clamp(6 / Math.sqrt(rows.length), 0.25, 0.85);
  const ordinary = rows.slice(0, MAX_LINES).filter((row) => !trials.highlight(row));
  const highlighted = trials.rows.filter(
    (row) => trials.highlight(row) && (shown.has(row) || trials.numbers[row] === choices.selected),
  );
  for (const row of [...ordinary.reverse(), ...highlighted]) {
    const highlight = trials.highlight(row);
    const style = {
      stroke: highlight ?? trials.colours[row],
      "stroke-width": highlight ? 3 : 1.4,
      "stroke-opacity": highlight ? 1 : opacity,
    };
    group.append(svgElement("path", { class: "line", d: outline(row), "data-trial": trials.numbers[row], ...style }));
  }

  const numberAt = (event) => Number(event.target.dataset.trial ?? -1);
  group.onpointermove = (event) =>
    numberAt(event) >= 0 && showTooltip(trials.describe(trials.rowByNumber.get(numberAt(event))), event);
  group.onpointerout = hideTooltip;
  group.onclick = (event) => numberAt(event) >= 0 && choose({ selected: numberAt(event) });
  return group;
}

function parallelAxis(axis, spacing, isLast) {
  const { label, key } = axis.column;
  const room = Math.floor(Math.min(spacing, 2 * PARALLEL.left) / 7.5);
  const title = label.length > room ? `…${label.slice(1 - room)}` : label;
  const group = svgElement("g", { class: "axis", transform: `translate(${axis.x} 0)`, "data-key": key });
  group.append(svgElement("text", { class: "title", y: 16 }, title, svgElement("title", {}, label)));
  if (axis.isLog)
    group.append(svgElement("text", { y: 30, "text-anchor": "middle", "font-size": 10, opacity: 0.7 }, "log"));

  const marks = axis.ticks.map((tick) => `M-4 ${toPixel(tick.position)}h8`).join("");
  group.append(svgElement("path", { class: "spine", d: `M0 ${toPixel(0)}V${toPixel(1)}${marks}` }));
  const band = svgElement("rect", { class: "range", x: -7, width: 14 });
  if (choices.ranges.has(key)) placeBand(band, ...axis.extent(choices.ranges.get(key)));
  group.append(band);
  const side = isLast ? { x: 21 } : { x: -9, "text-anchor": "end" };
  for (const tick of axis.ticks) {
    const text = shorten(tick.label, isLast || axis.x === PARALLEL.left ? 9 : 16);
    group.append(svgElement("text", { y: toPixel(tick.position) + 4, ...side }, text));
  }
  group.append(dragHandle(axis, band));
  return group;
}

function placeBand(band, from, to) {
  band.setAttribute("y", toPixel(Math.max(from, to)));
  band.setAttribute("height", Math.abs(to - from) * PARALLEL.length);
}

/** Return the area in which a drag sets the axis's range, and a click removes it. */
function dragHandle(axis, band) {
  const [foot, top] = [axis.hasMissing ? MISSING - 0.04 : -0.03, 1.03];
  const handle = svgElement("rect", { class: "handle", x: -14, width: 28 });
  placeBand(handle, foot, top);
  const positionOf = (event) => {
    const pixel = event.clientY - handle.ownerSVGElement.getBoundingClientRect().top;
    return clamp(1 - (pixel - PARALLEL.top) / PARALLEL.length, foot, top);
  };
  handle.onpointerdown = (press) => {
    const start = positionOf(press);
    handle.setPointerCapture(press.pointerId);
    handle.onpointermove = (event) => placeBand(band, start, positionOf(event));
    handle.onpointerup = (event) => {
      const [from, to] = [start, positionOf(event)].sort(compareValues);
      const range = to - from < MIN_DRAG ? null : axis.rangeBetween(from, to);
      if (range) choices.ranges.set(axis.column.key, range);
      else choices.ranges.delete(axis.column.key);
      choose();
    };
  };
  return handle;
}

/** Return a strip beside the objective's axis that shows which values have which colour. */
function colourKey(trials, axis) {
  const strips = RANK_COLOURS.flatMap((fill) => {
    const rows = trials.rows.filter((row) => trials.colours[row] === fill);
    const positions = rows.map((row) => axis.position(axis.column.values[row])).sort(compareValues);
    if (positions.length === 0) return [];
    const strip = svgElement("rect", { x: axis.x + 9, width: 8, fill, "pointer-events": "none" });
    placeBand(strip, positions[0] - 0.004, positions.at(-1) + 0.004);
    return [strip];
  });
  return svgElement("g", {}, ...strips.reverse());
}
