// Shows the open trial's log, and follows it until the trial has ended.

const MAX_LOG_CHARACTERS = 500_000;
const LOG_MILLISECONDS = 1000;

/** The log that is being shown. An earlier one stops when it finds another here. */
let openLog = null;

/** Show the log of the trial that is open, unless it is shown already. */
function followOpenTrial(sweep) {
  if (choices.selected === (openLog?.trial ?? null)) return;
  openLog = choices.selected === null ? null : { sweep, trial: choices.selected, isCut: false };
  byId("log").replaceChildren();
  byId("log-caption").textContent = "Reading its log…";
  setProblem("log", null);
  if (openLog) followLog(openLog);
}

async function followLog(log) {
  let place = { attempt: 1, offset: 0 };
  let unshown = "";
  while (log === openLog) {
    const piece = await ask("log", { sweep: log.sweep, trial: log.trial, ...place });
    if (log !== openLog) return setProblem("log", null);
    if (piece && (piece.attempt !== place.attempt || piece.offset !== place.offset)) {
      // A long log is read to its end before any of it is laid out.
      place = { attempt: piece.attempt, offset: piece.offset };
      unshown = (unshown + piece.text).slice(-2 * MAX_LOG_CHARACTERS);
      if (piece.text.length > 10_000) continue;
    }
    appendToLog(log, unshown);
    unshown = "";
    const hasEnded = piece?.trial_has_ended && !piece.text;
    if (piece) byId("log-caption").textContent = describeLog(log, piece.trial_has_ended);
    if (hasEnded) return;
    if (!piece?.trial_has_ended) await sleep(LOG_MILLISECONDS);
  }
}

/** Add text, and scroll to it unless the reader has scrolled away from the end. */
function appendToLog(log, text) {
  if (!text) return;
  const box = byId("log");
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 30;
  box.append(text);
  if (box.textContent.length > (isAtEnd ? 1.2 : 3) * MAX_LOG_CHARACTERS) {
    box.textContent = box.textContent.slice(-MAX_LOG_CHARACTERS);
    log.isCut = true;
  }
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}

function describeLog(log, hasEnded) {
  if (!byId("log").hasChildNodes()) return hasEnded ? "It has no output." : "It has no output yet.";
  const extent = log.isCut ? "The end of its output. sweep logs prints all of it." : "Its output.";
  return hasEnded ? extent : `${extent} New lines appear as they come.`;
}
