// Asks the dashboard's server, and tells the reader while it or its database does not answer.

const REQUEST_MILLISECONDS = 90_000;
/** What is wrong, by the path of the request that showed it. */
const problems = new Map();

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Return the server's answer to a path under /page, or null if there is a problem, which is then shown. */
async function ask(path, query) {
  let answer;
  try {
    const response = await fetch(`/page/${path}?${new URLSearchParams(query)}`, {
      signal: AbortSignal.timeout(REQUEST_MILLISECONDS),
    });
    const isJson = response.headers.get("Content-Type") === "application/json";
    answer = isJson ? await response.json() : { problem: await response.text() };
  } catch {
    answer = {
      problem:
        "The dashboard does not answer. If sweep dashboard has stopped, start it again and open its new address.",
    };
  }
  setProblem(path, answer.problem);
  return answer.problem ? null : answer;
}

function setProblem(path, problem) {
  if (problem) problems.set(path, problem.trim());
  else problems.delete(path);
  const [first] = problems.values();
  const text = first ? `${first}\nThis page is not up to date, and keeps trying.` : "";
  Object.assign(byId("problem"), { textContent: text, hidden: !first });
}
