// Fills the table of all trials, which sorts by any column, and in which columns can be added and removed.

const FIXED_COLUMNS = ["trial:trial", "trial:state"];
const COLUMN_GROUPS = [
  ["Metrics", ["objective", "metric"]],
  ["Parameters", ["param"]],
  ["How it ran", ["trial"]],
];

function drawTable(trials, rows) {
  const columns = trials.shownColumns;
  const table = byId("trials").firstElementChild;
  fill(table.tHead, [element("tr", {}, ...columns.map((column) => heading(trials, column)))]);
  const listed = sortRows(trials, rows).slice(0, choices.maxRows);
  fillRows(
    table.tBodies[0],
    listed.map((row) => tableRow(trials, columns, row)),
  );

  const unlisted = rows.length - listed.length;
  Object.assign(byId("more-rows"), { hidden: !unlisted, textContent: `Show more (${formatCount(unlisted)} are left)` });
  const leftOut = trials.content.metricsLeftOut;
  byId("metrics-left-out").textContent = leftOut
    ? `To keep it small, this file lacks ${leftOut} metrics, which sweep dashboard has.`
    : "";
  fill(byId("add-column"), columnOptions(trials.columns.filter((column) => !columns.includes(column))));
}

/** Replace only the rows that differ, so that a live table of many trials costs little to lay out again. */
function fillRows(body, made) {
  const present = new Map([...body.rows].map((row) => [row.dataset.trial, row]));
  const wanted = made.map((row) =>
    row.isEqualNode(present.get(row.dataset.trial) ?? null) ? present.get(row.dataset.trial) : row,
  );
  const kept = new Set(wanted);
  for (const row of present.values()) if (!kept.has(row)) row.remove();
  let next = body.firstElementChild;
  for (const row of wanted) {
    if (row === next) next = next.nextElementSibling;
    else body.insertBefore(row, next);
  }
}

/** Return the rows in the chosen order, with missing values last either way. At first, the best trial is first. */
function sortRows(trials, rows) {
  const column = trials.column(choices.sort?.key);
  if (!column) return rows;
  return rows.toSorted((first, second) => {
    const [a, b] = [column.values[first], column.values[second]];
    if (a === null || b === null) return (a === null) - (b === null);
    return choices.sort.direction * compareValues(a, b);
  });
}

function heading(trials, column) {
  const { key, label } = column;
  const firstDirection = column === trials.objective ? trials.content.sign : 1;
  const sort = () => {
    const direction = choices.sort?.key === key ? -choices.sort.direction : firstDirection;
    const isThirdClick = choices.sort?.key === key && direction === firstDirection;
    choose({ sort: isThirdClick ? null : { key, direction } });
  };
  const cell = element(
    "th",
    { scope: "col" },
    element("button", { className: "sort", onclick: sort, value: key, title: label }, label),
  );
  if (choices.sort?.key === key)
    cell.setAttribute("aria-sort", choices.sort.direction > 0 ? "ascending" : "descending");
  if (!FIXED_COLUMNS.includes(key)) {
    const remove = () => choose({ columns: choices.columns.set(key, false) });
    cell.append(element("button", { className: "remove", onclick: remove, title: "Remove this column" }, "×"));
  }
  return cell;
}

function tableRow(trials, columns, row) {
  const number = trials.numbers[row];
  const made = element("tr", { className: trials.states[row], tabIndex: 0 });
  made.dataset.trial = number;
  made.classList.toggle("best", number === trials.content.best);
  made.classList.toggle("selected", number === choices.selected);
  for (const column of columns) made.insertCell().textContent = formatValue(column.values[row]);
  return made;
}

function columnOptions(columns) {
  const groups = COLUMN_GROUPS.map(([label, kinds]) => {
    const own = columns.filter((column) => kinds.includes(column.kind));
    return element(
      "optgroup",
      { label },
      ...own.map((column) => element("option", { value: column.key }, column.label)),
    );
  });
  return [element("option", { value: "" }, "Add a column"), ...groups.filter((group) => group.children.length)];
}

function openRow(event) {
  const row = event.target.closest("tbody tr");
  if (row && (event.type === "click" || event.key === "Enter")) choose({ selected: Number(row.dataset.trial) });
}

byId("trials").addEventListener("click", openRow);
byId("trials").addEventListener("keydown", openRow);
byId("more-rows").addEventListener("click", () => choose({ maxRows: 2 * choices.maxRows }));
byId("add-column").addEventListener("change", (event) =>
  choose({ columns: choices.columns.set(event.target.value, true) }),
);
