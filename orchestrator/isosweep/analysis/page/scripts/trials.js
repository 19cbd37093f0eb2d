// Gives the rest of the page the trials: their columns, their metrics and their colours.

const BEST_COLOUR = "#c8372d";
const SELECTED_COLOUR = "#b52bd1";
const RUNNING_COLOUR = "#1a8a5e";
const UNFINISHED_COLOUR = "#a9b1bd";
/** The colours of the complete trials, from the best to the worst. Each has an equal share of them. */
const RANK_COLOURS = ["#081d58", "#253494", "#225ea8", "#1d91c0", "#41b6c4", "#7fcdbb", "#b5d97c", "#e3cf3f"];
const MAX_TOOLTIP_PARAMS = 8;

/** Wraps the content that `content.py` makes. A row is a trial's place in every column, with the best at 0. */
class Trials {
  constructor(content) {
    this.content = content;
    this.metrics = new Map(content.metrics.map((metric) => [metric.name, metric]));
    const own = content.columns.map((column) => ({ ...column, label: column.name }));
    const [numbers, states, objective] = own;
    this.numbers = numbers.values;
    this.states = states.values;
    this.objective = objective;
    this.rows = this.numbers.map((_, row) => row);
    this.rowByNumber = new Map(this.numbers.map((number, row) => [number, row]));
    this.params = own.filter((column) => column.kind === "param");

    const metricNames = new Set([...content.metricColumns, ...content.metricNames]);
    const metricColumns = [...metricNames].map((name) => this.metricColumn(name));
    this.columns = own.toSpliced(3 + this.params.length, 0, ...metricColumns);
    for (const column of this.columns) column.key = `${column.kind}:${column.name}`;
    this.colours = this.rankColours(this.rows);
  }

  metricColumn(name) {
    return {
      kind: "metric",
      name,
      label: name === this.objective.name ? `last ${name}` : name,
      values: this.metrics.get(name)?.last ?? this.rows.map(() => null),
      isShown: this.content.metricColumns.includes(name),
    };
  }

  /** Return a colour for each row. Those of `rows` that are complete get theirs by their rank among each other. */
  rankColours(rows) {
    const complete = rows.filter((row) => this.states[row] === "complete" && isNumber(this.objective.values[row]));
    complete.sort((a, b) => this.content.sign * (this.objective.values[a] - this.objective.values[b]));
    const colours = this.states.map((state) => (state === "running" ? RUNNING_COLOUR : UNFINISHED_COLOUR));
    complete.forEach((row, rank) => {
      colours[row] = RANK_COLOURS[Math.floor((rank * RANK_COLOURS.length) / complete.length)];
    });
    return colours;
  }

  column(key) {
    return this.columns.find((column) => column.key === key);
  }

  /** Return the column that a filter calls by that name. As in the CSV, `params.` or `metrics.` may come first. */
  columnNamed(name) {
    const prefixes = { param: "params.", metric: "metrics.", objective: "", trial: "trial." };
    return (
      this.columns.find((column) => column.name === name || column.label === name) ??
      this.columns.find((column) => prefixes[column.kind] + column.name === name) ??
      (name === "value" ? this.objective : undefined)
    );
  }

  get shownColumns() {
    return this.columns.filter((column) => choices.columns.get(column.key) ?? column.isShown);
  }

  /** Return the colour of the best trial or of the open one, or null for any other. */
  highlight(row) {
    if (this.numbers[row] === choices.selected) return SELECTED_COLOUR;
    return this.numbers[row] === this.content.best ? BEST_COLOUR : null;
  }

  /** Return the lines of a trial's tooltip. */
  describe(row) {
    const params = this.params.filter((column) => column.isShown).slice(0, MAX_TOOLTIP_PARAMS);
    const facts = [this.objective, ...params].filter((column) => column.values[row] !== null);
    const lines = facts.map(
      (column) => `${shorten(column.label, 40)} = ${shorten(formatValue(column.values[row]), 60)}`,
    );
    return [`trial ${this.numbers[row]}, ${this.states[row]}`, ...lines];
  }
}

/** Return the range of some numbers, without those that are so far out that they would flatten the rest. */
function rangeWithoutOutliers(numbers, scale = (value) => value) {
  const sorted = Float64Array.from(numbers).sort();
  const quantile = (share) => sorted[Math.round(share * (sorted.length - 1))];
  const [lowest, highest] = [quantile(0), quantile(1)];
  const [low, high] = [scale(quantile(0.15)), scale(quantile(0.8))];
  if (sorted.length < 5 || low === high) return [lowest, highest];
  const reach = 5 * (high - low);
  const kept = sorted.filter((value) => low - reach <= scale(value) && scale(value) <= high + reach);
  return [kept[0], kept.at(-1)];
}
