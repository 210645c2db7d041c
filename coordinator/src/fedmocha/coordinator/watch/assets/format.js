// Figures as text, and text as elements. Nothing on the page is ever parsed as HTML.
"use strict";

const find = (selector) => document.querySelector(selector);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Changes only what differs, which keeps the reader's focus, selection and half-made click.
function fill(node, ...children) {
  const identity = (child, place) => `${child.nodeName} ${child.dataset?.key ?? place}`;
  const old = new Map([...node.childNodes].map((child, place) => [identity(child, place), child]));
  const wanted = [...element("div", "", ...children).childNodes].map((fresh, place) => {
    const kept = old.get(identity(fresh, place));
    return kept ? update(kept, fresh) : fresh;
  });
  let next = node.firstChild;
  const dropUntil = (child) => {
    while (next !== child) [next] = [next.nextSibling, next.remove()];
  };
  // Asked once, since a browser may lay the whole page out to answer.
  const inUse = [document.activeElement, getSelection().anchorNode];
  for (const child of wanted) {
    // Moving a node takes its focus and selection away, so the others move around that one.
    if (inUse.some((each) => child.contains(each))) dropUntil(child);
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
  }
  dropUntil(null);
}

function update(node, fresh) {
  if (node.isEqualNode(fresh)) return node;
  if (node instanceof Text) return Object.assign(node, { data: fresh.data });
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) node.setAttribute(name, value);
  fill(node, ...fresh.childNodes);
  return node;
}

function button(className, text, data) {
  const node = element("button", className, text);
  Object.assign(node.dataset, data);
  return node;
}

const nameButton = (name) => button("name", name, { key: name });

// Messages name an option as a keyword, `min_rows=`, which here is --min-rows.
function prose(text) {
  return text.split(/`([a-z_1]+(?:=[^`]*)?|fedmocha [\w -]+)`/).map((piece, i) => {
    const flag = (_, name) => `--${name.replaceAll("_", "-")} `;
    return i % 2 ? element("code", "", piece.replace(/^(\w+)=/, flag).trim()) : piece;
  });
}

const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

const known = (format) => (value, ...rest) => (value == null ? "–" : format(value, ...rest));

const whole = known((value) => value.toLocaleString("en"));

const short = known((value, digits = 2) =>
  Math.abs(value) >= 10 ** (digits - 1) ? whole(Math.round(value)) : value.toLocaleString("en", { maximumSignificantDigits: digits }),
);

// An exact half goes to the even digit, as it does in the terminal.
const fixed = known((value, places) =>
  /50{19}$/.test(value.toFixed(places + 20))
    ? value.toLocaleString("en", { maximumFractionDigits: places, minimumFractionDigits: places, roundingMode: "halfEven" })
    : value.toFixed(places),
);

const scientific = known((value) =>
  value === 0 || (Math.abs(value) >= 0.01 && Math.abs(value) < 99)
    ? short(value)
    : value.toExponential(1).replace(".0e", "e").replace("+", ""),
);

// A figure that may be of any size, in a box that is not.
const compact = known((value) => (Math.abs(value) >= 1e7 ? value.toExponential(4).replace("+", "") : short(value, 5)));

const duration = known((seconds) => {
  if (seconds < 0.9995) return `${(seconds * 1e3).toFixed(seconds < 0.00995 ? 1 : 0)} ms`;
  const units = [[100, 1, "s"], [6000, 60, "min"], [172800, 3600, "h"], [Infinity, 86400, "days"]];
  const [, unit, name] = units.find(([limit]) => seconds < limit);
  return `${(seconds / unit).toFixed(seconds < 9.95 * unit ? 1 : 0)} ${name}`;
});

const size = known((bytes) => {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${short(bytes / 1000 ** power, 3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});

const errorText = known((error, measure) =>
  /(RMSE|loss)$/.test(measure) ? short(error, 4) : `${fixed(100 * error, 2)}%`,
);

const applies = (panel) => view.status.panels.includes(panel);

// Each measure's field of `DeviceScores`, its name, and its text.
function measures() {
  const { error_measure: measure } = view.status;
  return [
    ["error", measure === "RMSE" ? measure : "error", (value) => errorText(value, measure)],
    ["balanced_error", "balanced error", (value) => errorText(value, "error")],
    ["auc", "AUC", (value) => fixed(value, 4)],
    ["log_loss", "log loss", (value) => errorText(value, "log loss")],
  ];
}

function scoreFigures(rows, scores) {
  return measures().map(([field, name, text]) => [field === "error" || rows === "Training" ? `${rows} ${name}` : capital(name), text(scores?.[field])]);
}

function figures(pairs) {
  return pairs
    .filter(([, text]) => text !== "–")
    .map(([label, text]) => element("div", "", element("dt", "", label), element("dd", "", text)));
}

// `columns` holds a heading, a class and a function from a row to its cell.
function tableRows(columns, rows) {
  const head = columns.map(([heading, kind]) => element("th", kind, heading));
  const body = rows.map((row) => {
    const line = element("tr", "", ...columns.map(([, kind, cell]) => element("td", kind, cell(row))));
    line.dataset.key = `row ${row.name}`;
    return line;
  });
  return [element("tr", "", ...head), ...body];
}
