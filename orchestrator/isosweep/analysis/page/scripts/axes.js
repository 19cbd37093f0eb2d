// Makes the axes of the parallel coordinates. A position on an axis goes from 0 at its foot to 1 at its top.

/** The position of a trial that has no value, which is below the axis. */
const MISSING = -0.12;
const MAX_TICKS = 12;

/** Return a column's axis, which has its `ticks`, and converts between values, positions and ranges. */
function makeAxis(column) {
  const present = column.values.filter((value) => value !== null);
  const distinct = [...new Set(present)];
  const axis =
    distinct.every(isNumber) && distinct.length > 1 ? numberAxis(column, present, distinct) : categoryAxis(distinct);
  const hasMissing = present.length < column.values.length;
  if (hasMissing) axis.ticks.push({ position: MISSING, label: "none" });
  return { ...axis, column, hasMissing };
}

function compareValues(a, b) {
  if (isNumber(a) && isNumber(b)) return Math.sign(a - b);
  if (isNumber(a) || isNumber(b)) return isNumber(a) ? -1 : 1;
  return a.localeCompare(b, "en", { numeric: true });
}

function categoryAxis(distinct) {
  const categories = distinct.toSorted(compareValues);
  const positions = new Map(categories.map((value, at) => [value, (at + 0.5) / categories.length]));
  positions.set(null, MISSING);
  const labelled = categories.filter((_, at) => at % Math.ceil(categories.length / MAX_TICKS) === 0);
  const margin = 0.25 / categories.length;
  return {
    ticks: labelled.map((value) => ({ position: positions.get(value), label: formatValue(value) })),
    position: (value) => positions.get(value) ?? MISSING,
    rangeBetween(low, high) {
      const within = [...positions.keys()].filter(
        (value) => low <= positions.get(value) && positions.get(value) <= high,
      );
      return within.length ? { categories: within } : null;
    },
    extent(range) {
      const kept = range.categories?.map((value) => positions.get(value) ?? MISSING) ?? [0, 1];
      return [Math.max(Math.min(...kept) - margin, MISSING - 0.03), Math.max(...kept) + margin];
    },
  };
}

function numberAxis(column, present, distinct) {
  const sorted = distinct.toSorted(compareValues);
  const [lowest, highest] = [sorted[0], sorted.at(-1)];
  const isMeasured = column.kind === "objective" || column.kind === "metric";
  const isLog = lowest > 0 && (column.isLog || (isMeasured && isCrowdedAtItsFoot(sorted)));
  let [low, high] = isMeasured ? rangeWithoutOutliers(present, isLog ? Math.log10 : undefined) : [lowest, highest];
  const ofBest = column.values[0] ?? low;
  [low, high] = [Math.min(low, ofBest), Math.max(high, ofBest)];

  // Halves keep the difference of two huge numbers finite.
  const [scale, unscale] = isLog ? [Math.log10, (power) => 10 ** power] : [(value) => value / 2, (half) => half * 2];
  const width = scale(high) - scale(low) || 1;
  const position = (value) => (isNumber(value) ? clamp((scale(value) - scale(low)) / width, 0, 1) || 0 : MISSING);
  const valueAt = (at) => unscale(scale(low) + at * width);

  const isListed = !isMeasured && sorted.length <= 8;
  const inner = isListed ? sorted : roundNumbers(low, high, isLog);
  const ticks = spacedTicks([low, high, ...inner], position);
  if (low > lowest) ticks[0].label = `≤ ${ticks[0].label}`;
  if (high < highest && ticks[1]) ticks[1].label = `≥ ${ticks[1].label}`;
  return {
    ticks,
    position,
    isLog,
    rangeBetween: (from, to) => ({
      low: from <= 0 ? null : valueAt(Math.min(from, 0.999)),
      high: to >= 1 ? null : valueAt(Math.max(to, 0)),
      hasMissing: from <= MISSING,
      hasOnlyMissing: to < 0,
    }),
    extent(range) {
      const from = isNumber(range.low) ? position(range.low) : 0;
      const to = isNumber(range.high) ? position(range.high) : 1;
      return [range.hasMissing ? MISSING - 0.03 : from, range.hasOnlyMissing ? MISSING + 0.03 : to];
    },
  };
}

/** Return whether positive numbers span a factor of 8, and most of them would lie low on a linear axis. */
function isCrowdedAtItsFoot(sorted) {
  const [median, high] = [0.5, 0.9].map((share) => sorted[Math.floor(share * (sorted.length - 1))]);
  return high > 8 * sorted[0] && median < high / 3;
}

/** Return a few round numbers between two others. */
function roundNumbers(low, high, isLog) {
  const decades = isLog ? Math.log10(high) - Math.log10(low) : 0;
  if (decades >= 1) {
    const stride = Math.ceil(decades / 6);
    const powers = Array.from({ length: 8 }, (_, at) => 10 ** (Math.floor(Math.log10(low)) + at * stride));
    const multiples = decades > 3 ? [1] : [1, 3];
    return multiples
      .flatMap((multiple) => powers.map((power) => multiple * power))
      .filter((value) => low < value && value < high);
  }
  const rough = high / 5 - low / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 5].find((multiple) => multiple * unit >= rough) ?? 10);
  return Array.from({ length: 6 }, (_, at) => (Math.ceil(low / step) + at) * step).filter((value) => value < high);
}

/** Return a tick for each value that does not crowd an earlier one, with enough digits to tell them apart. */
function spacedTicks(values, position) {
  const kept = [];
  for (const value of values) {
    if (kept.every((other) => Math.abs(position(other) - position(value)) > 0.06)) kept.push(value);
  }
  const areDistinct = (digits) => new Set(kept.map((value) => formatValue(value, digits))).size === kept.length;
  const digits = [3, 4, 5, 6].find(areDistinct) ?? 8;
  return kept.map((value) => ({ position: position(value), label: formatValue(value, digits) }));
}
