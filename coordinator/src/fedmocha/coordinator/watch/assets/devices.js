// The table of devices, and the dialog that shows one.
"use strict";

const PAGE_ROWS = 192;
const LEVELS = { forgotten: "bad", offline: "bad", overdue: "bad", missing: "bad", late: "warning", ok: "good" };
const BUDGET = [
  ["ε", (device) => short(device.epsilon, 3)],
  ["δ", (device) => scientific(device.delta)],
  ["ε spent", (device) => short(device.epsilon_spent, 3)],
];
const listing = { offset: 0, limit: 12, match: "", order: "", lost_to: "" };
let openName = null;

const statePill = (state) => element("span", `pill ${LEVELS[state] ?? "neutral"}`, state);

function why({ reason, last_error: fault, notes }) {
  const parts = [reason, fault && element("span", "fault", fault), ...notes].filter(Boolean);
  return element("span", "", ...parts.flatMap((part) => ["; ", part]).slice(1));
}

// Each is a field to sort by, a heading, a class and a function from a device to its cell.
function deviceColumns({ devices, test, live_error: live, epsilon }) {
  const scored = measures()
    .filter(([field]) => field === "error" || test?.[field] != null)
    .map(([field, name, text]) => {
      const key = `${test ? "test" : "train"}_${field}`;
      const cell = (device) => text(device[key]);
      if (field !== "error") return [key, capital(name), "number minor", cell];
      return [key, `${test ? "Test" : "Training"} ${name}`, "number", cell];
    });
  const work = [
    ...scored,
    ...(live == null ? [] : [["live_error", `Live ${measures()[0][1]}`, "number", (device) => measures()[0][2](device.live_error)]]),
    ["rows", "Rows", "number minor", (device) => whole(device.rows)],
    ["passes", "Passes", "number minor pace", (device) => short(device.last_round && device.passes)],
    ["total_passes", "In all", "number minor pace", (device) => short(device.total_passes, 3)],
    ...(applies("theta") ? [["theta", "θ", "number minor pace", (device) => scientific(device.theta)]] : []),
    ["round_trip", "Round trip", "number minor", (device) => duration(device.round_trip)],
  ];
  return [
    ["name", "Device", "text", (device) => nameButton(device.name)],
    ["", "State", "", (device) => statePill(device.state)],
    ...(epsilon == null ? work : BUDGET.map(([heading, cell]) => ["", heading, heading === "ε spent" ? "number" : "number minor", cell])),
    ["missed_rounds", "Missed", "number minor", (device) => whole(device.missed_rounds)],
    ...(devices.some((device) => why(device).textContent) ? [["", "Why", "why", why]] : []),
  ];
}

function showDevices(status) {
  const { devices, matching_devices: matching, device_count: total, baselines } = status;
  const columns = deviceColumns(status);
  const [headings, ...rows] = tableRows(
    columns.map(([field, heading, ...rest]) => [field ? button("sort", heading, { field }) : heading, ...rest]),
    devices,
  );
  const sorted = columns.findIndex(([field]) => field && field === listing.order.replace("-", ""));
  headings.cells[sorted]?.setAttribute("aria-sort", listing.order.startsWith("-") ? "descending" : "ascending");
  // Paper repeats a table's head on each sheet.
  fill(find("#devices table"), ...(devices.length ? [element("thead", "", headings), ...rows] : []));
  find("#devices table").style.setProperty("--on-a-phone", columns.filter(([, , kind]) => !/minor|why|text/.test(kind)).length);
  const last = listing.offset + devices.length;
  const shown = listing.offset ? `${whole(listing.offset + 1)} to ${whole(last)}` : whole(last);
  const order = sorted < 0 ? "worst first" : `by ${columns[sorted][1]}`;
  const lostTo = baselines.find(({ name }) => name === listing.lost_to);
  fill(
    find("#devices .note"),
    devices.length ? `${shown} of ${whole(matching)}, ${order}` : "",
    ...(lostTo ? [`, that do worse than ${lostTo.label} `, button("filter", "Show all", { baseline: "" })] : []),
  );
  fill(find("#devices .empty"), !total ? "No device has joined yet." : listing.match.trim() ? "No device has such a name." : "There are none.");
  find("#devices .empty").hidden = devices.length > 0;
  fill(find("#devices .more"), listing.limit < PAGE_ROWS ? "Show more" : "Next");
  find("#devices .more").hidden = last >= matching;
  find("#devices .previous").hidden = !listing.offset;
}

async function openDevice(name) {
  openName = name;
  if (await showOpenDevice()) find("#device").showModal();
}

async function showOpenDevice() {
  const name = openName;
  const detail = name == null ? null : await source.device(name);
  if (!detail || name !== openName) return false;
  const { status: device, outcomes = "", neighbours = [], departures = [], compared = {} } = detail;
  const [[, measure, error]] = measures();
  const cells = [...outcomes].map((letter) => element("span", letter in OUTCOMES ? letter : ""));
  const nearest = tableRows([
    ["", "text", (other) => nameButton(other.name)],
    ["", "number", (other) => other.similarity.toFixed(3)],
  ], neighbours).slice(1);
  const scores = figures([
    ...scoreFigures("Test", Object.fromEntries(measures().map(([field]) => [field, device[`test_${field}`]]))),
    [`Training ${measure}`, error(device.train_error)],
    [`Live ${measure}`, error(device.live_error)],
  ]);
  const { baselines, comparison_measure: judged } = view.status;
  const rivals = tableRows([
    ["Model", "label", ({ label }) => capital(label)],
    ...(judged === measure ? [] : [[capital(judged), "number", ({ name }) => errorText(compared[name], judged)]]),
    [capital(measure), "number", ({ name }) => error(name === "multi-task" ? device.test_error : device.baseline_errors[name])],
  ], [{ name: "multi-task", label: "this job" }, ...baselines]);
  const facts = figures(view.status.epsilon != null ? BUDGET.map(([heading, cell]) => [heading, cell(device)]) : [
    ["Training rows", whole(device.rows)],
    ["Rows waiting", whole(device.waiting_rows || null)],
    ["Test rows", whole(detail.test?.rows)],
    ["Empty cells", whole(device.empty_cells)],
    ["Last round", whole(device.last_round)],
    ["Missed rounds", whole(device.missed_rounds)],
    ["Last passes", short(device.last_round && device.passes)],
    ["Total passes", short(device.total_passes, 3)],
    ["θ at most", scientific(applies("theta") ? device.theta : null)],
    ["Last work", duration(device.last_round && device.work_seconds)],
    ["Round trip", duration(device.round_trip)],
  ]);
  const part = (heading, shown, content) => element("div", "", ...(shown ? [element("h3", "", heading), content] : []));
  fill(find("#device-name"), device.name);
  fill(
    find("#device .body"),
    element("p", "", statePill(device.state), " ", why(device)),
    part("Recent rounds", cells.length, element("div", "strip", ...cells)),
    element("dl", "figures", ...scores, ...facts),
    part(`Against the baselines, judged by ${judged}`, baselines.length, element("table", "", ...rivals)),
    part("Where it departs from the fleet", departures.length, departuresTable(departures)),
    part("Nearest neighbours", nearest.length, element("table", "", ...nearest)),
    element("p", "note", detail.outcomes == null ? "Of so large a fleet, only the worst devices have their rounds, departures and neighbours here." : ""),
  );
  return true;
}

function relist(changes) {
  Object.assign(listing, { offset: 0 }, changes);
  return source.refresh();
}

// A heading sorts one way, then the other, and then gives the worst first again.
function nextOrder(field) {
  const cycle = field === "name" ? [field, `-${field}`, ""] : [`-${field}`, field, ""];
  return cycle[(cycle.indexOf(listing.order) + 1) % cycle.length];
}

addEventListener("click", async ({ target }) => {
  if (target.matches(".name")) openDevice(target.dataset.key);
  if (target.matches(".close, dialog")) find("#device").close();
  if (target.matches(".sort")) relist({ order: nextOrder(target.dataset.field) });
  if (target.matches(".filter")) {
    find("#devices input").value = "";
    await relist({ lost_to: target.dataset.baseline, match: "", limit: Math.max(listing.limit, 48) });
    find("#devices .name")?.focus();
  }
});
find("#device").addEventListener("close", () => (openName = null));
find("#devices .more").addEventListener("click", async ({ target }) => {
  if (listing.limit >= PAGE_ROWS) return turnPage(PAGE_ROWS);
  const shown = view.status.devices.length;
  await relist({ limit: Math.min(listing.limit * 4, PAGE_ROWS) });
  if (target.hidden) document.querySelectorAll("#devices .name")[shown]?.focus();
});
find("#devices .previous").addEventListener("click", () => turnPage(-PAGE_ROWS));
// A search is among all devices.
find("#devices input").addEventListener("input", ({ target }) => relist({ match: target.value, lost_to: "" }));

async function turnPage(rows) {
  await relist({ offset: Math.max(listing.offset + rows, 0) });
  find("#devices .name")?.focus();
}
