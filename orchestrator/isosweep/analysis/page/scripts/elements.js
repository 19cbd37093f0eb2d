// Makes elements and writes values. Whatever a user wrote goes into the page as a text node, never as HTML.

const byId = (id) => document.getElementById(id);

/** Return a new element with these properties. A child that is a string becomes text. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function svgElement(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Replace an element's children, unless they would be the same. That keeps an open menu, and selected text. */
function fill(parent, children) {
  const present = parent.childNodes;
  const isSame = present.length === children.length && children.every((child, at) => child.isEqualNode(present[at]));
  if (isSame) return;
  const focused = [...parent.querySelectorAll("button, a")].indexOf(document.activeElement);
  parent.replaceChildren(...children);
  parent.querySelectorAll("button, a")[focused]?.focus({ preventScroll: true });
}

const isNumber = (value) => typeof value === "number";
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const shorten = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const formatCount = (count) => count.toLocaleString("en");

function formatValue(value, digits = 5) {
  if (value === null) return "–";
  if (!isNumber(value) || Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  if (size < 1e-4 || size >= 1e9) return value.toExponential(digits - 1).replace(/\.?0*e/, "e");
  return String(Number(value.toPrecision(digits)));
}

function showTooltip(lines, pointer) {
  const tooltip = Object.assign(byId("tooltip"), { textContent: lines.join("\n"), hidden: false });
  const fitsRight = pointer.clientX + 14 + tooltip.offsetWidth < innerWidth;
  tooltip.style.left = `${Math.max(0, pointer.clientX + (fitsRight ? 14 : -14 - tooltip.offsetWidth))}px`;
  tooltip.style.top = `${clamp(pointer.clientY + 14, 0, innerHeight - tooltip.offsetHeight)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}

/** What the reader has chosen. It outlives the content, which a live page replaces again and again. */
const choices = {
  filterText: "",
  states: new Set(),
  /** The ranges that were dragged on the parallel axes, by their column's key. */
  ranges: new Map(),
  /** The metric of each panel of curves, or null for the sweep's default. */
  panels: [null, null],
  logScales: [false, false],
  /** Whether the table has a column, by its key, for those that were added or removed. */
  columns: new Map(),
  sort: null,
  maxRows: 1000,
  /** The number of the trial that is open. */
  selected: null,
};

/** Change the choices, and have the page drawn again. */
function choose(changes = {}) {
  Object.assign(choices, changes);
  document.dispatchEvent(new Event("choice"));
}
