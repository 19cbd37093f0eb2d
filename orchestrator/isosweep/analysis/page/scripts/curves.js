// Draws the two panels of learning curves, each with the metric that was chosen for it.

const MAX_CURVES = 200;

/** Return the name of a panel's metric, or undefined if the sweep has none for it. */
function panelMetric(trials, panel) {
  return choices.panels[panel] ?? trials.content.panels[panel] ?? trials.content.metricNames[panel];
}

function drawCurves(trials, rows) {
  const names = trials.content.metricNames;
  byId("curves-section").hidden = names.length === 0;
  // Both panels must have their width before either is drawn.
  for (const panel of [0, 1]) byId(`panel-${panel}`).hidden = panelMetric(trials, panel) === undefined;
  return [0, 1].map((panel) => {
    const metric = trials.metrics.get(panelMetric(trials, panel));
    if (!metric) return null;
    fill(
      byId(`metric-${panel}`),
      names.map((name) => element("option", { value: name }, name)),
    );
    byId(`metric-${panel}`).value = metric.name;
    return drawPanel(trials, rows, panel, metric);
  });
}

function drawPanel(trials, rows, panel, metric) {
  const shown = new Set(rows);
  const all = metric.curves.map(([number, x, y]) => ({ number, x, y, row: trials.rowByNumber.get(number) }));
  const matching = all.filter((curve) => shown.has(curve.row));
  const curves = matching.slice(0, MAX_CURVES);
  const selected = all.find((curve) => curve.number === choices.selected);
  if (selected && !curves.includes(selected)) curves.push(selected);
  byId(`curves-${panel}-caption`).textContent = describeCurves(metric, matching.length);

  byId(`curves-${panel}`).hidden = all.length === 0;
  if (all.length === 0) return null;

  const layout = curveLayout(metric, curves, choices.logScales[panel]);
  const onHover = (point, pointer) => {
    const here = `${shorten(metric.name, 40)} is ${formatValue(point.y)} at ${formatValue(point.x)}`;
    showTooltip([...trials.describe(trials.rowByNumber.get(point.customdata)), "", here], pointer);
  };
  return drawPlot(`curves-${panel}`, { data: curveTraces(trials, curves), layout }, onHover);
}

function describeCurves(metric, count) {
  const sentences = [];
  if (count === 0) sentences.push("There is no curve of this metric for these trials.");
  if (count > MAX_CURVES)
    sentences.push(`The best ${MAX_CURVES} of ${formatCount(count)} curves. Filter to see others.`);
  if (metric.lacksTrials) {
    sentences.push(
      `To keep the page small, it has this curve only for the best ${formatCount(metric.curves.length)} trials.`,
    );
  }
  if (metric.isThinned) sentences.push("Long curves are thinned.");
  return sentences.join(" ");
}

/** Return one trace for all the curves of each colour, since Plotly is slow with a trace for each. */
function curveTraces(trials, curves) {
  const order = [UNFINISHED_COLOUR, ...RANK_COLOURS.toReversed(), RUNNING_COLOUR, BEST_COLOUR, SELECTED_COLOUR];
  const opacity = curves.length > 50 ? 0.55 : 0.85;
  const colours = trials.rankColours(curves.map(({ row }) => row));
  return order.flatMap((color) => {
    const own = curves.filter(({ row }) => (trials.highlight(row) ?? colours[row]) === color);
    if (own.length === 0) return [];
    const isHighlighted = color === BEST_COLOUR || color === SELECTED_COLOUR;
    const common = { hoverinfo: "none", opacity: isHighlighted ? 1 : opacity };
    const lines = {
      mode: "lines",
      line: { color, width: isHighlighted ? 3 : 1.3, dash: color === RUNNING_COLOUR ? "dot" : "solid" },
      x: own.flatMap(({ x }) => [...x, null]),
      y: own.flatMap(({ y }) => [...y, null]),
      customdata: own.flatMap(({ x, number }) => [...x.map(() => number), null]),
    };
    const ends = {
      mode: "markers",
      marker: { color, size: isHighlighted ? 9 : 5 },
      x: own.map(({ x }) => x.at(-1)),
      y: own.map(({ y }) => y.at(-1)),
      customdata: own.map(({ number }) => number),
    };
    return [
      { ...common, ...lines },
      { ...common, ...ends },
    ];
  });
}

function curveLayout(metric, curves, isLog) {
  const axis = (title) => ({
    title: { text: escapeForPlotly(title) },
    gridcolor: "#eceef2",
    linecolor: "#8b95a3",
    tickcolor: "#8b95a3",
    ticks: "outside",
    zeroline: false,
    automargin: true,
  });
  const yaxis = { ...axis(metric.name), type: isLog ? "log" : "linear", exponentformat: "e" };
  const values = curves.flatMap(({ y }) => y);
  const [low, high] = rangeWithoutOutliers(values);
  if (!isLog && low < high) {
    // The end of the first curve stays in view, however far ahead of the others it is.
    const [bottom, top] = [Math.min(low, curves[0].y.at(-1)), Math.max(high, curves[0].y.at(-1))];
    yaxis.range = [bottom - (top - bottom) / 20, top + (top - bottom) / 20];
  }
  return {
    height: 340,
    xaxis: { ...axis(metric.axis), rangemode: "tozero" },
    yaxis,
    margin: { l: 10, r: 10, t: 12, b: 10 },
    font: { family: "system-ui, sans-serif", size: 13, color: "#1c2430" },
    hovermode: "closest",
    showlegend: false,
  };
}

for (const panel of [0, 1]) {
  byId(`metric-${panel}`).addEventListener("change", (event) => {
    choose({ panels: choices.panels.with(panel, event.target.value) });
  });
  byId(`log-${panel}`).addEventListener("change", (event) => {
    choose({ logScales: choices.logScales.with(panel, event.target.checked) });
  });
}
