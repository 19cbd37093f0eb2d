// Draws the whole page from the trials and the reader's choices.

/** Draw everything. Until that is done, the body lacks the attribute `data-drawn`. */
async function drawPage(trials) {
  delete document.body.dataset.drawn;
  byId("explorer").hidden = trials.rows.length === 0;
  hideTooltip();
  if (trials.rows.length) {
    const rows = filterRows(trials);
    const drawings = [...drawFigures(trials, rows), ...drawCurves(trials, rows)];
    drawParallel(trials, rows);
    drawTable(trials, rows);
    await Promise.all(drawings);
  }
  drawTrialPanel(trials);
  document.body.dataset.drawn = "yes";
}

/** Call `redraw` after the reader's choices or the window's width have changed, once for changes that come together. */
function redrawOnChange(redraw) {
  let timer;
  let width = innerWidth;
  const schedule = () => {
    delete document.body.dataset.drawn;
    clearTimeout(timer);
    timer = setTimeout(redraw, document.activeElement === byId("filter") ? 150 : 0);
  };
  document.addEventListener("choice", schedule);
  addEventListener("resize", () => {
    if (innerWidth !== width) schedule();
    width = innerWidth;
  });
}
