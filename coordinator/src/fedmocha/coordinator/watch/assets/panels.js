// Draws the page from `view`, which the live page and the report each fill in their own way.
"use strict";

const view = { status: null, history: null, errors: null, relationships: null };

// Each panel's chart, and the part of `view` that it waits for.
const CHARTS = {
  gap: [gapChart, "history"],
  timeline: [timelineChart, "history"],
  errors: [errorsChart, "errors"],
  relationships: [relationshipsChart, "relationships"],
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
  for (const name of ["progress", "health", "benefit"]) {
    const { level, headline, detail } = status[name];
    const pieces = name === "health" && status.device_count ? [detail] : detail.split("`");
    find(`#${name}`).className = level;
    fill(find(`#${name} strong`), headline);
    fill(find(`#${name} p`), ...pieces.map((text, i) => (i % 2 ? element("code", "", text) : text)));
  }
  const started = status.round > 0;
  find(".grid").hidden = status.phase === "waiting";
  fill(find("#figures"), ...figures([
    ["Round", whole(status.round)],
    ["Gap", scientific(status.gap)],
    ["Objective", short(status.primal, 5)],
    ["Test error", errorText(status.test_error, status.error_measure)],
    ["Devices", whole(status.device_count)],
    ["Deadline", duration(started ? status.deadline : null)],
    ["σ′", short(started ? status.sigma_prime : null, 3)],
    ["Training time", duration(started ? status.seconds : null)],
    ["Traffic", size(status.bytes_up + status.bytes_down)],
  ]));
  showComparison(status);
  showDevices(status);
}

function showComparison({ baselines, error_measure: measure }) {
  find("#comparison").hidden = !baselines.length;
  if (!baselines.length) return;
  const models = [{ name: "This job", test_error: baselines[0].own_error }, ...baselines];
  const rows = tableRows([
    ["Model", "", (model) => BASELINES[model.name] ?? model.name],
    ["Test error", "number", (model) => errorText(model.test_error, measure)],
    ["This job wins on", "number", (model) => model.better == null ? "" : `${whole(model.better)} of ${whole(model.better + model.equal + model.worse)}`],
    ["and loses on", "number", (model) => model.worse?.toLocaleString("en") ?? ""],
  ], models);
  const least = Math.min(...models.map((model) => model.test_error));
  models.forEach((model, i) => rows[i + 1].classList.toggle("best", model.test_error === least));
  fill(find("#comparison table"), ...rows);
}

function showCharts(changed) {
  if (!window.Plotly || !view.status || find(".grid").hidden) return;
  for (const [name, [make, part]] of Object.entries(CHARTS)) {
    if (changed && changed !== part) continue;
    if (view[part]) showChart(find(`#${name}`), make(view, find(`#${name}`).clientWidth));
  }
}

function showChart(panel, chart) {
  const plot = panel.querySelector(".chart");
  const signature = JSON.stringify([chart, colour("card")]);
  if (drawn[panel.id]?.signature === signature) return;
  drawn[panel.id] = { signature, pick: chart?.pick };
  (panel.querySelector(".empty") ?? panel).hidden = panel.id === "tuning" ? !chart : Boolean(chart);
  plot.hidden = !chart;
  fill(panel.querySelector(".note"), chart?.note ?? "");
  if (!chart) return;
  const first = !plot.on;
  const height = chart.height ?? 300;
  plot.style.height = `${height}px`;
  Plotly.react(plot, chart.traces, {
    height,
    margin: { l: 8, r: 8, t: 10, b: 8 },
    font: { family: getComputedStyle(plot).fontFamily, size: 11, color: colour("muted") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    showlegend: false,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    dragmode: false,
    ...chart.layout,
  }, { displayModeBar: false, responsive: true });
  if (!first) return;
  plot.on("plotly_click", ({ points }) => {
    const name = drawn[panel.id].pick?.(points[0]);
    if (name) openDevice(name);
  });
}

addEventListener("load", () => showCharts());
addEventListener("resize", () => showCharts());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => showCharts());
