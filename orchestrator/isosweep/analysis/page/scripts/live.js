// Starts a page that the dashboard serves, and keeps it up to date.

const POLL_MILLISECONDS = 2000;

/** The sweep's name. Without one in the address, the page takes the latest sweep and then stays with it. */
let sweepName = new URLSearchParams(location.search).get("sweep");
let trials = null;
let version = "";
let isPointerDown = false;
let lastUpdate = Promise.resolve();
const shownHtml = new Map();

/** Return the metrics that the reader's choices need. The server sends only those, and the sweep's defaults. */
function wantedMetrics() {
  if (!trials) return [];
  const filtered = parseFilter(choices.filterText).map((term) => term.operator && trials.columnNamed(term.name));
  const keys = [...choices.ranges.keys(), choices.sort?.key];
  const columns = [...trials.shownColumns, ...filtered, ...keys.map((key) => trials.column(key))];
  const names = columns.filter((column) => column?.kind === "metric").map((column) => column.name);
  names.push(panelMetric(trials, 0), panelMetric(trials, 1));
  return [...new Set(names)].filter((name) => trials.content.metricNames.includes(name));
}

const lacksMetrics = () => wantedMetrics().some((name) => !trials.metrics.has(name));

/** Fetch the content if it has changed, or lacks a metric. Return whether there is a new one. */
async function fetchContent() {
  const query = [["version", lacksMetrics() ? "" : version], ...wantedMetrics().map((name) => ["metric", name])];
  if (sweepName !== null) query.push(["sweep", sweepName]);
  const answer = await ask("content", query);
  if (answer?.waiting)
    byId("answer").replaceChildren(element("h1", {}, "No sweep yet"), element("p", {}, answer.waiting));
  if (!answer?.content) return false;
  while (isPointerDown) await sleep(100); // Drawing again would cut a drag short.
  ({ version } = answer);
  trials = new Trials(answer.content);
  sweepName = answer.content.name;
  document.title = `Sweep ${sweepName}`;
  for (const id of ["answer", "notes"]) {
    // The server's templates have escaped this HTML.
    if (shownHtml.get(id) !== answer[id]) byId(id).innerHTML = answer[id];
    shownHtml.set(id, answer[id]);
  }
  return true;
}

/** Fetch the content and draw it. Updates take turns, so that an older answer never replaces a newer one. */
function update() {
  lastUpdate = lastUpdate.then(async () => (await fetchContent()) && drawPage(trials)).catch(reportError);
  return lastUpdate;
}

async function onChoice() {
  if (!trials) return;
  if (lacksMetrics()) await update();
  const drawing = drawPage(trials);
  followOpenTrial(sweepName);
  await drawing;
}

async function updateOverview() {
  const overview = await ask("overview", {});
  if (!overview) return;
  const links = overview.sweeps.map(({ name, state }) => {
    const link = element("a", { href: `/?${new URLSearchParams({ sweep: name })}` }, name, element("small", {}, state));
    if (name === sweepName) link.setAttribute("aria-current", "page");
    return link;
  });
  fill(byId("sweeps"), links);
  byId("optuna-link").hidden = !overview.hasOptuna;

  const { headings, rows, notes } = overview.agents;
  const makeRow = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, formatValue(cell))));
  const table = element("table", {}, makeRow("th", headings), ...rows.map((cells) => makeRow("td", cells)));
  byId("agents-section").hidden = false;
  fill(byId("agents"), rows.length ? [table] : []);
  fill(
    byId("agent-notes"),
    notes.map((note) => element("p", {}, note)),
  );
}

async function poll() {
  for (let isFirst = true; ; isFirst = false) {
    if (isFirst || !document.hidden) {
      await update();
      await updateOverview();
    }
    await sleep(POLL_MILLISECONDS);
  }
}

addEventListener(
  "pointerdown",
  (event) => (isPointerDown = event.button === 0 && !event.target.closest("select")),
  true,
);
for (const type of ["pointerup", "pointercancel", "blur"])
  addEventListener(
    type,
    (event) => {
      if (type !== "blur" || event.target === window) isPointerDown = false;
    },
    true,
  );
redrawOnChange(onChoice);
poll();
