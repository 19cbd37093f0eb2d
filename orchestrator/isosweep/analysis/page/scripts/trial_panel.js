// Shows all that is known of the open trial, in a panel at the foot of the window.

function drawTrialPanel(trials) {
  const row = trials.rowByNumber.get(choices.selected);
  byId("trial-panel").hidden = row === undefined;
  if (row === undefined) return;
  const best = choices.selected === trials.content.best ? ", the best" : "";
  byId("trial-title").textContent = `Trial ${choices.selected}: ${trials.states[row]}${best}`;

  const known = trials.columns.filter((column) => !FIXED_COLUMNS.includes(column.key) && column.values[row] !== null);
  const noteFirst = known.toSorted((a, b) => (b.key === "trial:note") - (a.key === "trial:note"));
  const facts = noteFirst.flatMap((column) => [
    element("dt", {}, column.label),
    element("dd", {}, String(column.values[row])),
  ]);
  fill(byId("trial-facts"), facts);
  const command = byId("log-command");
  if (command) command.textContent = `sweep logs ${choices.selected} --sweep=${trials.content.quotedName}`;
}

byId("close-trial").addEventListener("click", () => choose({ selected: null }));
document.addEventListener("keydown", (event) => event.key === "Escape" && choose({ selected: null }));
