// The table of devices, and the dialog that shows one.
// live.js or report.js supplies `loadStatus()` and `loadDevice(name)`.
"use strict";

const LONGEST_LISTING = 1000;
const LEVELS = { forgotten: "bad", offline: "bad", missing: "bad", late: "warning", ok: "good" };
const listing = { limit: 12, match: "" };
let openName = null;

const statePill = (state) => element("span", `pill ${LEVELS[state] ?? "neutral"}`, state);

function nameButton(name) {
  const button = element("button", "name", name);
  button.title = name;
  return button;
}

function why({ reason, last_error: fault }) {
  const faults = fault ? [reason ? "; " : "", element("span", "fault", fault)] : [];
  return element("span", "", reason, ...faults);
}

function showDevices({ devices, matching_devices: matching, device_count: total, error_measure: measure }) {
  const rows = tableRows([
    ["Device", "", (device) => nameButton(device.name)],
    ["State", "", (device) => statePill(device.state)],
    ["Rows", "number", (device) => whole(device.rows)],
    ["Passes", "number", (device) => short(device.last_round && device.passes)],
    ["In all", "number", (device) => short(device.total_passes, 3)],
    ["θ", "number", (device) => scientific(device.theta)],
    ["Round trip", "number", (device) => duration(device.round_trip)],
    ["Missed", "number", (device) => whole(device.missed_rounds)],
    ["Test error", "number", (device) => errorText(device.test_error, measure)],
    ["Why", "why", why],
  ], devices);
  fill(find("#devices table"), ...(devices.length ? rows : []));
  const shown = devices.length < matching ? `${whole(devices.length)} of ${whole(matching)}, worst first` : "Worst first";
  fill(find("#devices .note"), devices.length ? shown : "");
  fill(find("#devices .empty"), total ? "No device has such a name." : "No device has joined yet.");
  find("#devices .empty").hidden = devices.length > 0;
  find("#devices .more").hidden = devices.length >= Math.min(matching, LONGEST_LISTING);
}

async function openDevice(name) {
  openName = name;
  if (await showOpenDevice()) find("#device").showModal();
}

async function showOpenDevice() {
  const name = openName;
  const detail = name == null ? null : await loadDevice(name);
  if (!detail || name !== openName) return false;
  const { status: device, outcomes, neighbours, test } = detail;
  const error = (value) => errorText(value, view.status.error_measure);
  const cells = [...outcomes].map((letter) => element("span", letter in OUTCOMES ? letter : ""));
  const nearest = tableRows([
    ["", "", (other) => nameButton(other.name)],
    ["", "number", (other) => other.similarity.toFixed(3)],
  ], neighbours).slice(1);
  const facts = figures([
    ["Training rows", whole(device.rows)],
    ["Empty cells", whole(device.empty_cells)],
    ["Last round", whole(device.last_round)],
    ["Missed rounds", whole(device.missed_rounds)],
    ["Last passes", short(device.last_round && device.passes)],
    ["Total passes", short(device.total_passes, 3)],
    ["θ at most", scientific(device.theta)],
    ["Last work", duration(device.last_round && device.work_seconds)],
    ["Round trip", duration(device.round_trip)],
    ["Training error", error(device.train_error)],
    ["Test error", error(device.test_error)],
    ["Test AUC", short(test?.auc, 3)],
    ...Object.entries(device.baseline_errors).map(([key, value]) => [`${BASELINES[key]} error`, error(value)]),
  ].filter(([, text]) => text !== "–"));
  fill(find("#device-name"), device.name);
  fill(
    find("#device .body"),
    element("p", "", statePill(device.state), " ", why(device)),
    ...(cells.length ? [element("h3", "", "Recent rounds"), element("div", "strip", ...cells)] : []),
    element("dl", "figures", ...facts),
    ...(nearest.length ? [element("h3", "", "Nearest neighbours"), element("table", "", ...nearest)] : []),
  );
  return true;
}

addEventListener("click", ({ target }) => {
  if (target.matches(".name")) openDevice(target.title);
  if (target.matches(".close, dialog")) find("#device").close();
});
find("#device").addEventListener("close", () => (openName = null));
find("#devices .more").addEventListener("click", () => {
  listing.limit = Math.min(listing.limit * 4, LONGEST_LISTING);
  loadStatus();
});
find("#devices input").addEventListener("input", ({ target }) => {
  listing.match = target.value;
  loadStatus();
});
