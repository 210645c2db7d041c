// Draws the page from `view`, which the live page and the report each fill in their own way.
"use strict";

const view = { status: null, history: null, errors: null, relationships: null, insights: null };
// `refresh()` shows the status with the devices that `listing` asks for; `device(name)` gives one.
const source = {};
const PRINTED_ROWS = 200;
const VERDICTS = { better: ["good", "better"], tie: ["neutral", "a tie"], worse: ["warning", "worse"] };

// Each panel's chart, and the part of `view` that it waits for.
const CHARTS = {
  live: [liveChart, "history"],
  gap: [gapChart, "history"],
  timeline: [timelineChart, "history"],
  errors: [errorsChart, "errors"],
  relationships: [relationshipsChart, "relationships"],
  calibration: [calibrationChart, "insights"],
  validation: [validationChart, "history"],
  tuning: [tuningChart, "history"],
};
const drawn = {};

function showConnection(text, level) {
  fill(find("#connection"), text);
  find("#connection").className = `pill ${level}`;
}

function showStatus() {
  const { status } = view;
  find("main").hidden = false;
  document.title = `${status.progress.headline} · fedmocha`;
  fill(find("#job"), status.job);
  for (const name of ["quality", "progress", "health", "benefit", "drift", "privacy", "caution"]) {
    const { level, headline, detail } = status[name] ?? { level: "", headline: "", detail: "" };
    Object.assign(find(`#${name}`), { className: level, hidden: !level });
    fill(find(`#${name} strong`), headline);
    fill(find(`#${name} p`), ...prose(detail));
  }
  const started = status.round > 0;
  find(".grid").hidden = find("#about").hidden = status.phase === "waiting";
  fill(find("#figures"), ...figures([
    ...scoreFigures(status.test ? "Test" : "Training", status.test ?? status.train),
    ["ε asked", short(status.epsilon, 3)],
    ["ε spent", short(status.epsilon_spent, 3)],
    ["δ", scientific(status.delta)],
    ["Devices", whole(status.device_count)],
    ["Round", whole(status.round)],
    ["Gap", scientific(status.gap)],
    ["Objective", compact(status.primal)],
    ["Deadline", duration(started ? status.deadline : null)],
    ["σ′", short(started && status.gap != null ? status.sigma_prime : null, 3)],
    [status.simulated ? "Simulated time" : "Training time", duration(started ? status.seconds : null)],
    ["Traffic", size(status.bytes_up + status.bytes_down)],
  ]));
  fill(find("#about p"), ...prose(status.about.join(" ")));
  fill(find("#about ul"), ...status.notes.map((note) => element("li", "", ...prose(note))));
  showComparison(status);
  showDevices(status);
}

function showComparison({ baselines, compared, comparison_measure: judged }) {
  find("#comparison").hidden = !baselines.length;
  fill(find("#errors .legend"), ...baselines.map(({ name, label }) => element("li", name, label)));
  if (!baselines.length) return;
  const own = { name: "", label: "this job", test: compared, figure: baselines[0].own_figure };
  const others = measures().filter(([field, name]) => name !== judged && compared[field] != null);
  const verdict = ({ outcome }) => (outcome ? element("span", `pill ${VERDICTS[outcome][0]}`, VERDICTS[outcome][1]) : "");
  fill(find("#comparison .note"), `On the same test rows, judged by ${judged}. A difference within noise is a tie.`);
  fill(find("#comparison table"), ...tableRows([
    ["Model", "label", ({ label }) => capital(label)],
    [capital(judged), "number", ({ figure }) => errorText(figure, judged)],
    ...others.map(([field, name, text]) => [capital(name), field === "error" ? "number" : "number minor", ({ test }) => text(test[field])]),
    ["This job is", "", verdict],
    ["Wins on", "number minor", ({ better, equal, worse }) => (better == null ? "" : `${whole(better)} of ${whole(better + equal + worse)}`)],
  ], [own, ...baselines]));
  fill(find("#comparison ul"), ...baselines.filter(({ worse }) => worse).map(({ name, label, worse, losers }) => {
    const rest = worse > losers.length ? [" and ", button("filter", `${whole(worse - losers.length)} more`, { baseline: name })] : [];
    return element("li", "", `Loses to ${label} on ${whole(worse)}: `, ...losers.flatMap((each) => [", ", nameButton(each)]).slice(1), ...rest);
  }));
}

function showCharts(changed) {
  if (!view.status || find(".grid").hidden) return;
  if (view.insights) showInsights();
  if (view.history) showTrials();
  for (const [name, [make, part]] of Object.entries(CHARTS)) {
    if (!window.Plotly || !view[part] || (changed && changed !== part)) continue;
    // Shown first, so that it has a width.
    const panel = Object.assign(find(`#${name}`), { hidden: false });
    showChart(panel, make(view, panel.clientWidth));
  }
}

function showChart(panel, chart) {
  panel.hidden = !chart;
  const plot = panel.querySelector(".chart");
  const signature = JSON.stringify([chart, colour("card"), panel.clientWidth]);
  if (!chart || drawn[panel.id]?.signature === signature) return;
  drawn[panel.id] = { signature, pick: chart.pick };
  fill(panel.querySelector(".note"), ...prose(chart.note));
  plot.hidden = !chart.traces;
  if (plot.hidden) return;
  const first = !plot.on;
  const height = chart.height ?? 300;
  plot.style.height = `${height}px`;
  Plotly.react(plot, chart.traces, {
    height,
    width: plot.clientWidth,
    margin: { l: 8, r: 8, t: 10, b: 8 },
    font: { family: getComputedStyle(plot).fontFamily, size: 11, color: colour("muted") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    showlegend: false,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    dragmode: false,
    ...chart.layout,
  }, { displayModeBar: false });
  if (!first) return;
  plot.on("plotly_click", ({ points }) => {
    const name = drawn[panel.id].pick?.(points[0]);
    if (name) openDevice(name);
  });
}

// Nothing is redrawn once a page is laid out for paper, so it takes the paper's width just before.
let rowsOnScreen;
addEventListener("beforeprint", () => {
  document.documentElement.className = "printing";
  rowsOnScreen = listing.limit;
  relist({ limit: PRINTED_ROWS, offset: listing.offset });
  showCharts();
});
addEventListener("afterprint", () => {
  document.documentElement.className = "";
  relist({ limit: rowsOnScreen, offset: listing.offset });
  showCharts();
});
addEventListener("load", () => showCharts());
const resizes = new ResizeObserver(() => requestAnimationFrame(() => showCharts()));
for (const name of Object.keys(CHARTS)) resizes.observe(find(`#${name}`));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => showCharts());
