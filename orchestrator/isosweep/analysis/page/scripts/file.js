// Starts a page that is a file, and so holds all of its content.

const trials = new Trials(JSON.parse(byId("content").textContent));
redrawOnChange(() => drawPage(trials));
drawPage(trials);
