// Decides which trials are shown, from the filter's text, the chosen states and the ranges on the axes.

/** Matches one term: a condition such as `lr < 1e-3`, or else a word. Quotes may hold spaces and signs. */
const TERM = /(?:"([^"]*)"|([^\s,<>=!"]+))\s*(<=|>=|!=|==|=|<|>)\s*(?:"([^"]*)"|([^\s,]*))|"([^"]*)"|([^\s,]+)/g;
const COMPARISONS = new Map([
  ["<", (a, b) => a < b],
  ["<=", (a, b) => a <= b],
  [">", (a, b) => a > b],
  [">=", (a, b) => a >= b],
]);

/** Return the terms of the filter's text. A word has only a `text`. */
function parseFilter(text) {
  const terms = [...text.matchAll(TERM)].map(([, quotedName, name, operator, quoted, bare, phrase, word]) =>
    operator ? { name: quotedName ?? name, operator, text: quoted ?? bare } : { text: phrase ?? word },
  );
  return terms.filter((term) => term.operator || !["and", "&&"].includes(term.text));
}

/** Return a function that says whether a row meets the term, or else a sentence that says what is wrong with it. */
function makeTest(trials, { name, operator, text }) {
  if (!operator) return makeTextTest(trials, text.toLowerCase());
  const column = trials.columnNamed(name);
  if (!column) return `No column is called ${name}. Put a name or a text that has spaces or signs in "quotes".`;
  if (text === "") return () => true;
  const number = Number(text);
  if (COMPARISONS.has(operator)) {
    if (Number.isNaN(number)) return `${text} is not a number. Write it as in ${name} ${operator} 1e-3.`;
    return (row) => isNumber(column.values[row]) && COMPARISONS.get(operator)(column.values[row], number);
  }
  const isEqual = (value) =>
    isNumber(value)
      ? value === number || Number(formatValue(value)) === number
      : value?.toLowerCase() === text.toLowerCase();
  return (row) => isEqual(column.values[row]) !== (operator === "!=");
}

function makeTextTest(trials, text) {
  const columns = trials.shownColumns;
  const matches = (value) => (isNumber(value) ? formatValue(value) === text : value?.toLowerCase().includes(text));
  return (row) => columns.some((column) => matches(column.values[row]));
}

/** A range has either the `categories` that it keeps, or a `low` and a `high`, which are null at an open end. */
function isInRange(range, value) {
  if (range.categories) return range.categories.includes(value);
  if (!isNumber(value)) return value === null && range.hasMissing;
  return !range.hasOnlyMissing && value >= (range.low ?? value) && value <= (range.high ?? value);
}

function describeRange(label, range) {
  if (range.categories) return `${label}: ${range.categories.map((value) => formatValue(value)).join(", ")}`;
  if (range.hasOnlyMissing) return `${label}: none`;
  const [low, high] = [range.low, range.high].map((end) => formatValue(end, 3));
  if (range.low === null) return range.high === null ? `${label}: any` : `${label} ≤ ${high}`;
  return range.high === null ? `${label} ≥ ${low}` : `${label}: ${low} to ${high}`;
}

/** Return the rows that pass every filter, with the best first, and show the filter's controls. */
function filterRows(trials) {
  const made = parseFilter(choices.filterText).map((term) => makeTest(trials, term));
  const tests = made.filter((test) => typeof test === "function");
  if (choices.states.size) tests.push((row) => choices.states.has(trials.states[row]));
  for (const [key, range] of choices.ranges) {
    const column = trials.column(key);
    if (column) tests.push((row) => isInRange(range, column.values[row]));
  }
  const rows = trials.rows.filter((row) => tests.every((test) => test(row)));

  const problem = made.find((test) => typeof test === "string");
  Object.assign(byId("filter-problem"), { textContent: problem ?? "", hidden: !problem });
  byId("count").textContent = `${formatCount(rows.length)} of ${formatCount(trials.rows.length)} trials`;
  fill(byId("states"), stateButtons(trials));
  fill(byId("ranges"), rangeButtons(trials));
  return rows;
}

function stateButtons(trials) {
  return [...new Set([...trials.states, ...choices.states])].map((state) => {
    const count = trials.states.filter((other) => other === state).length;
    const onclick = () => {
      if (!choices.states.delete(state)) choices.states.add(state);
      choose();
    };
    const button = element("button", { onclick, value: state }, `${formatCount(count)} ${state}`);
    button.setAttribute("aria-pressed", choices.states.has(state));
    return button;
  });
}

function rangeButtons(trials) {
  return [...choices.ranges].map(([key, range]) => {
    const onclick = () => {
      choices.ranges.delete(key);
      choose();
    };
    const text = shorten(describeRange(trials.column(key)?.label ?? key, range), 60);
    return element("button", { onclick, value: key, title: "Remove this range" }, `${text} ×`);
  });
}

byId("filter").addEventListener("input", (event) => choose({ filterText: event.target.value }));
