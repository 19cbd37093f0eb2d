// Draws the whole page from the trials and the reader's choices.

/** What each part of the page was last drawn from. */
const drawnFrom = new Map();

/** Call `draw` unless the trials are the same as last time, and so is everything else that the part depends on. */
function drawIfChanged(draw, trials, rows, ...others) {
  const basis = JSON.stringify([rows, others], (_, value) => (value instanceof Map ? [...value] : value));
  const last = drawnFrom.get(draw);
  drawnFrom.set(draw, { trials, basis });
  return last?.trials === trials && last.basis === basis ? null : draw(trials, rows);
}

/** Draw whatever has changed. Until that is done, the body lacks the attribute `data-drawn`. */
async function drawPage(trials) {
  delete document.body.dataset.drawn;
  byId("explorer").hidden = trials.rows.length === 0;
  if (trials.rows.length) {
    const rows = filterRows(trials);
    const width = byId("explorer").clientWidth;
    const { selected, panels, logScales, columns, ranges, sort, maxRows } = choices;
    const figures = drawIfChanged(drawFigures, trials, rows, width);
    const curves = drawIfChanged(drawCurves, trials, rows, width, selected, panels, logScales);
    drawIfChanged(drawParallel, trials, rows, width, selected, columns, ranges);
    drawIfChanged(drawTable, trials, rows, selected, columns, sort, maxRows);
    await Promise.all([figures, curves].flat());
  }
  drawTrialPanel(trials);
  document.body.dataset.drawn = "yes";
}

/** Call `redraw` after the reader's choices or the page's width have changed, once for changes that come together. */
function redrawOnChange(redraw) {
  let timer;
  const schedule = () => {
    delete document.body.dataset.drawn;
    hideTooltip();
    clearTimeout(timer);
    timer = setTimeout(redraw, document.activeElement === byId("filter") ? 150 : 0);
  };
  document.addEventListener("choice", schedule);

  const main = document.querySelector("main");
  let width = main.clientWidth;
  new ResizeObserver(() => {
    if (main.clientWidth !== width) schedule();
    width = main.clientWidth;
  }).observe(main);
}
