// Which columns matter, which classes are confused, and the settings that were tried.
"use strict";

const percent = (share) => `${short(100 * share)}%`;
const signed = (value) => `${value < 0 ? "−" : "+"}${short(Math.abs(value))}`;

// A stretch of a cell's width, with both ends from 0 to 1.
function stretch(kind, from, to) {
  const node = element("span", kind);
  node.style.left = `${100 * Math.min(from, to)}%`;
  node.style.width = `${100 * Math.abs(to - from)}%`;
  return node;
}

// Of two classes every column speaks for the last, which the heading then names once.
function columnName({ name, label }) {
  return element("span", "", name, view.status.classes.length > 2 ? element("small", "", ` for ${label}`) : "");
}

function columnHeading() {
  const { classes } = view.status;
  return classes.length === 2 ? `Column (+ favours '${classes[1]}')` : "Column";
}

function weightColumns(columns) {
  const reach = Math.max(...columns.map(({ effect, spread }) => Math.abs(effect) + spread)) || 1;
  const at = (value) => 0.5 + value / reach / 2;
  return [
    [columnHeading(), "text", columnName],
    ["", "plot", ({ effect, spread }) =>
      element("div", "track centred", stretch("bar", 0.5, at(effect)), stretch("range", at(effect - spread), at(effect + spread)))],
    ["Mean", "number", ({ effect }) => signed(effect)],
    ["± among devices", "number", ({ spread }) => short(spread < 1e-4 * reach ? 0 : spread)],
  ];
}

function splitColumns([{ split_share: most }]) {
  return [
    ["Column", "text", ({ name }) => name],
    ["", "plot", ({ split_share: share }) => element("div", "track", stretch("bar", 0, share / most))],
    ["Splits", "number", ({ split_share: share }) => percent(share)],
  ];
}

function showInsights() {
  const { columns, columns_note: columnsNote, classes, classes_note: classesNote } = view.insights;
  const ofTrees = columns[0]?.split_share != null;
  showTable("columns", columnsNote, (ofTrees ? splitColumns : weightColumns)(columns), columns);
  showTable("classes", classesNote, [
    ["Class", "text", ({ name }) => name],
    ["Rows", "number", ({ rows }) => whole(rows)],
    ["Wrong", "number", ({ rows, wrong }) => percent(wrong / rows)],
    ["", "plot minor", ({ rows, wrong }) => element("div", "track", stretch("bar", 0, wrong / rows))],
    ["Mostly taken for", "text", ({ taken_for: other, taken, wrong }) =>
      taken ? element("span", "", other, element("small", "", ` ${whole(taken)}${taken < wrong ? " or more" : ""} of ${whole(wrong)}`)) : "–"],
  ], classes);
  showHorizons(view.insights);
}

function showHorizons({ horizons, horizons_note: note }) {
  const rmse = measures()[0][2];
  const stepsOf = ({ first, last }) => (first === last ? whole(last) : `${whole(first)} to ${whole(last)}`);
  showTable("horizons", note, [
    ["Steps ahead", "text", ({ name }) => name],
    ["Forecast", "number", ({ error }) => rmse(error)],
    ["Last value", "number", ({ last_value_error: error }) => rmse(error)],
    ["Last season", "number", ({ last_season_error: error }) => rmse(error)],
    ["Held", "number", ({ held }) => (held == null ? "–" : percent(held))],
  ], horizons.map((band) => ({ ...band, name: stepsOf(band) })));
  find("#horizons").hidden = !note;
}

function showTable(panel, note, columns, rows) {
  find(`#${panel}`).hidden = !(note && applies(panel));
  fill(find(`#${panel} .note`), ...prose(note));
  fill(find(`#${panel} table`), ...(rows.length ? tableRows(columns, rows) : []));
}

function departuresTable(departures) {
  return element("table", "", ...tableRows([
    [columnHeading(), "text", columnName],
    ["This device", "number", ({ own }) => signed(own)],
    ["The fleet", "number", ({ effect }) => signed(effect)],
  ], departures));
}

// It is the tuning chart's legend too.
function showTrials() {
  const best = families(view.history.trials).slice(0, SERIES);
  fill(find("#tuning table"), ...tableRows([
    ["Setting", "text", ({ name, shade }) => {
      const key = element("span", "key", name);
      key.style.setProperty("--outcome", `var(--${shade})`);
      return key;
    }],
    ["Best lam", "number", ({ best: trial }) => scientific(trial.lam)],
    [`${capital(view.history.tuning_measure)}, less is better`, "number", ({ best: trial }) => short(trial.error, 4)],
  ], best));
}
