// Figures as text, and text as elements. Nothing on the page is ever parsed as HTML.
"use strict";

const find = (selector) => document.querySelector(selector);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Leaving an unchanged node alone keeps the reader's selection and focus.
function fill(node, ...children) {
  const fresh = node.cloneNode();
  fresh.append(...children);
  if (!fresh.isEqualNode(node)) node.replaceChildren(...fresh.childNodes);
}

const known = (format) => (value, ...rest) => (value == null ? "–" : format(value, ...rest));

const whole = known((value) => value.toLocaleString("en"));

const short = known((value, digits = 2) =>
  Math.abs(value) >= 100 ? whole(Math.round(value)) : String(Number(value.toPrecision(digits))),
);

const scientific = known((value) =>
  value === 0 || (Math.abs(value) >= 0.01 && Math.abs(value) < 99)
    ? short(value)
    : value.toExponential(1).replace(".0e", "e").replace("+", ""),
);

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
  measure === "RMSE" ? short(error, 4) : `${(100 * error).toFixed(2)}%`,
);

function figures(pairs) {
  return pairs.map(([label, text]) =>
    element("div", "", element("dt", "", label), element("dd", "", text)),
  );
}

// `columns` holds a heading, a class and a function from a row to its cell.
function tableRows(columns, rows) {
  const head = columns.map(([heading, kind]) => element("th", kind, heading));
  const body = rows.map((row) =>
    element("tr", "", ...columns.map(([, kind, cell]) => element("td", kind, cell(row)))),
  );
  return [element("tr", "", ...head), ...body];
}
