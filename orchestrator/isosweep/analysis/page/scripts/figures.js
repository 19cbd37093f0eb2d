// Draws figures with Plotly, and keeps their zoom when they are drawn again.

const AXIS_NAME = /^[xy]axis\d*$/;
/** For each element, the figure that it was last given, and the ranges to which the reader has zoomed. */
const plots = new Map();

/** Return text in which Plotly finds no tags. */
function escapeForPlotly(text) {
  return shorten(text, 60).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** A zoom holds for as long as its axis shows the same thing. */
const zoomKey = (name, axis) => JSON.stringify([name, axis.title?.text, axis.type === "log"]);

/** Draw a figure in the element of that id. `onHover` takes the point under the pointer, and the pointer's event. */
async function drawPlot(id, figure, onHover = null) {
  const isNew = !plots.has(id);
  const plot = Object.assign(plots.get(id) ?? { zoom: new Map() }, { figure, onHover });
  plots.set(id, plot);
  const layout = { ...structuredClone(figure.layout), width: Math.max(byId(id).clientWidth, 200) };
  for (const [name, axis] of Object.entries(layout).filter(([name]) => AXIS_NAME.test(name))) {
    const range = plot.zoom.get(zoomKey(name, axis));
    if (range) Object.assign(axis, { range: [...range], autorange: false });
  }
  layout.legend = { ...layout.legend, uirevision: "kept" };
  const reset = { name: "reset", title: "Zoom out", icon: Plotly.Icons.home, click: () => resetZoom(id) };
  const settings = {
    displaylogo: false,
    doubleClick: false,
    showTips: false,
    modeBarButtons: [["toImage", reset]],
    toImageButtonOptions: { scale: 2 },
  };
  await Plotly.react(id, figure.data, layout, settings);
  if (isNew) listenToPlot(id, plot);
}

function resetZoom(id) {
  const plot = plots.get(id);
  plot.zoom.clear();
  return drawPlot(id, plot.figure, plot.onHover);
}

function listenToPlot(id, plot) {
  const drawn = byId(id);
  drawn.on("plotly_relayout", (changes) => {
    for (const [name, part] of Object.keys(changes).map((path) => path.split("."))) {
      if (AXIS_NAME.test(name) && part?.startsWith("range")) {
        plot.zoom.set(zoomKey(name, plot.figure.layout[name]), [...drawn.layout[name].range]);
      }
    }
  });
  drawn.on("plotly_doubleclick", () => setTimeout(() => resetZoom(id)));
  drawn.on("plotly_hover", ({ points, event }) => event && plot.onHover?.(points[0], event));
  drawn.on("plotly_unhover", hideTooltip);
  drawn.on(
    "plotly_click",
    ({ points }) => isNumber(points[0].customdata) && choose({ selected: points[0].customdata }),
  );
}

/** Draw the figures that `content.py` has made, with the trials that are not among `rows` faded. */
function drawFigures(trials, rows) {
  const numbers = rows.length < trials.rows.length ? new Set(rows.map((row) => trials.numbers[row])) : null;
  return Object.entries(trials.content.figures).map(([id, { plot, caption }]) => {
    byId(`${id}-section`).hidden = !plot && id !== "importance";
    byId(`${id}-caption`).textContent = caption;
    byId(id).hidden = !plot;
    if (!plot) return null;
    const data = plot.data.map((trace, at) => fadeOthers(trace, at, numbers));
    const basis = JSON.stringify([data, plot.layout, byId(id).clientWidth]);
    return plots.get(id)?.figure.basis === basis ? null : drawPlot(id, { data, layout: plot.layout, basis });
  });
}

function fadeOthers(trace, index, numbers) {
  // By its `uid`, Plotly remembers that a trace was switched off in the legend.
  const uid = `trace${trace.name ?? index}${trace.xaxis ?? ""}`.replace(/\W/g, "");
  if (!numbers || !trace.customdata) return { ...trace, uid };
  const selectedpoints = trace.customdata.flatMap((number, at) => (numbers.has(number) ? [at] : []));
  return { ...trace, uid, selectedpoints, unselected: { marker: { opacity: 0.1 } } };
}
