// Each chart is a function from data to {note, traces, layout}, or to null if there is nothing yet.
"use strict";

const LABEL_LENGTH = 16;
const OUTCOMES = { r: "replied", p: "partial", l: "late", m: "missing" };
const BASELINES = { local: "Local", global: "Global", intercepts: "Intercepts" };

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

// Plotly reads tags and entities in labels and hover texts.
const literal = (text) => text.replace(/[&<>]/g, (c) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[c]);

function label(name) {
  const letters = [...name];
  if (letters.length <= LABEL_LENGTH) return literal(name);
  // Names often differ only at their ends.
  return literal(`${letters.slice(0, LABEL_LENGTH - 7).join("")}…${letters.slice(-6).join("")}`);
}

function axis(settings) {
  const lines = { gridcolor: colour("line"), linecolor: colour("line"), zeroline: false };
  return { ...lines, ticks: "", ticklabelstandoff: 4, automargin: true, fixedrange: true, ...settings };
}

const titled = (text) => ({ text, standoff: 6 });

// Devices are placed by number, since Plotly would take some names for dates or quantities.
function nameAxis(names, room, settings) {
  const step = Math.max(Math.ceil(names.length / room), 1);
  const tickvals = names.map((_, i) => i).filter((i) => i % step === 0);
  const ticktext = tickvals.map((i) => label(names[i]));
  return axis({ tickvals, ticktext, tickfont: { size: 10 }, showgrid: false, ...settings });
}

function logAxis(values, settings) {
  const logs = values.filter((value) => value > 0).map(Math.log10);
  const wide = Math.max(...logs) - Math.min(...logs);
  const ticks = wide > 2 ? { dtick: Math.ceil(wide / 8), tickformat: ".0e" } : { tickformat: ".2~g" };
  return axis({ type: "log", ...ticks, ...settings });
}

function errorAxis(measure, settings) {
  return axis({ tickformat: measure === "RMSE" ? "" : "~%", ...settings });
}

function gapChart({ history: { rounds, timeline }, status }, width) {
  const certified = rounds.some((each) => each.gap != null);
  const value = (each) => (certified ? each.gap : each.primal);
  if (!rounds.some((each) => value(each) > 0)) return null;
  const own = rounds.filter((each) => each.activity === "training");
  const before = rounds.filter((each) => each.activity !== "training");
  // Tuning can take ten times the rounds of the job's own fit, so each has an axis of its own.
  const split = own.length > 0 && before.length > 0;
  const line = (name, some, shade, looks) => ({
    name,
    x: some.map((each) => each.round),
    y: some.map((each) => (value(each) > 0 ? value(each) : null)),
    text: some.map((each) => `${literal(each.activity)}, after ${duration(each.seconds)}`),
    mode: some.length < 40 ? "lines+markers" : "lines",
    marker: { size: 5, color: colour(shade) },
    hovertemplate: "<b>%{y:.2e}</b> in round %{x}<br>%{text}<extra></extra>",
    ...looks,
  });
  const traces = [
    line("tuning and baselines", before, "muted", { line: { width: 1 }, xaxis: split ? "x2" : "x" }),
    line("training", own, "accent", { line: { width: 2.2 } }),
  ].filter((trace) => trace.x.length);
  const values = rounds.map(value);
  const { x: main } = traces.at(-1);
  if (certified && own.length) {
    values.push(status.tolerance);
    traces.push({
      name: `goal ${scientific(status.tolerance)}`,
      x: [main[0] - 1, main.at(-1)],
      y: [status.tolerance, status.tolerance],
      mode: "lines",
      line: { color: colour("good"), width: 1.2, dash: "dot" },
      hoverinfo: "skip",
    });
  }
  const layout = {
    showlegend: width > 420,
    hovermode: "x",
    xaxis: { ...roundAxis(main.at(-1) - main[0]), domain: [split ? 0.36 : 0, 1] },
    yaxis: logAxis(values, { anchor: split ? "x2" : "x" }),
  };
  if (split) layout.xaxis2 = axis({ domain: [0, 0.32], showgrid: false, nticks: 3, anchor: "y" });
  return {
    note: certified ? "Proven distance to the optimum" : "No gap is proven: this is the objective",
    height: width < 420 ? 260 : timelineHeight(timeline, status),
    traces,
    layout,
  };
}

function timelineHeight({ rows }, status) {
  return Math.max(300, 11.5 * rows.length + (rows.length < status.device_count ? 110 : 46));
}

function roundAxis(span) {
  return axis({ title: titled("round"), showgrid: false, tickformat: ",d", ...(span < 8 && { dtick: 1 }) });
}

function timelineChart({ history: { timeline }, status }) {
  const { rounds, rows } = timeline;
  if (!rounds.length || !rows.length) return null;
  const letters = Object.keys(OUTCOMES);
  const shades = Object.values(OUTCOMES).map(colour);
  const names = rows.map((row) => row.name);
  const cells = (cell) => rows.map((row) => [...row.outcomes].map((letter) => cell(letter, row)));
  const sampled = rows.length < status.device_count;
  const traces = [{
    type: "heatmap",
    x: rounds,
    z: cells((letter) => (letter in OUTCOMES ? letters.indexOf(letter) : null)),
    text: cells((letter, row) => `<b>${literal(row.name)}</b><br>${OUTCOMES[letter]}`),
    zmin: -0.5,
    zmax: 3.5,
    colorscale: shades.flatMap((shade, i) => [[i / 4, shade], [(i + 1) / 4, shade]]),
    showscale: false,
    hoverongaps: false,
    xgap: rounds.length > 60 ? 0 : 1,
    ygap: 1,
    hovertemplate: "%{text} in round %{x}<extra></extra>",
  }];
  const layout = {
    xaxis: roundAxis(rounds.length),
    yaxis: nameAxis(names, Infinity, { autorange: "reversed", domain: [0, sampled ? 0.86 : 1] }),
  };
  if (sampled) {
    for (const outcome of Object.values(OUTCOMES).reverse()) {
      traces.push({
        type: "bar",
        x: rounds,
        y: timeline[outcome],
        yaxis: "y2",
        marker: { color: colour(outcome), line: { width: 0 } },
        hovertemplate: `%{y:,} ${outcome} in round %{x}<extra></extra>`,
      });
    }
    const middle = { tickvals: [status.device_count / 2], ticktext: ["whole fleet"] };
    layout.yaxis2 = axis({ domain: [0.88, 1], showgrid: false, tickfont: { size: 10 }, ...middle });
    Object.assign(layout, { barmode: "stack", bargap: 0 });
  }
  return {
    note: sampled ? `The worst ${rows.length} of ${whole(status.device_count)}` : "",
    height: timelineHeight(timeline, status),
    pick: (point) => (point.data.type === "heatmap" ? names[point.y] : null),
    traces,
    layout,
  };
}

function errorsChart({ errors, status }, width) {
  if (!errors.length) return null;
  const measure = status.error_measure;
  const held = errors[0].test_error != null;
  const names = errors.map((device) => device.name);
  const series = (name, value, looks) => ({
    name,
    y: errors.map(value),
    text: errors.map((each) => `<b>${literal(each.name)}</b><br>${errorText(value(each), measure)}`),
    textposition: "none",
    hovertemplate: `%{text}, ${name}<extra></extra>`,
    ...looks,
  });
  const own = (device) => (held ? device.test_error : device.train_error);
  const traces = [series("this job", own, { type: "bar", marker: { color: colour("accent"), line: { width: 0 } } })];
  for (const { name } of status.baselines) {
    const marker = { color: colour(name), size: 7, symbol: name === "local" ? "circle" : "diamond" };
    const looks = { mode: "markers", marker, cliponaxis: false, textposition: undefined };
    traces.push(series(name, (device) => device.baseline_errors[name], looks));
  }
  const sample = errors.length < status.device_count ? `; ${errors.length} of ${whole(status.device_count)} devices` : "";
  return {
    note: `${measure === "RMSE" ? measure : "Share wrong"} on ${held ? "held-out" : "training"} rows${sample}`,
    height: status.baselines.length ? 320 : 360,
    pick: (point) => names[point.x],
    traces,
    layout: {
      showlegend: traces.length > 1,
      xaxis: nameAxis(names, width / 15, { tickangle: -55 }),
      yaxis: errorAxis(measure, { rangemode: "nonnegative" }),
    },
  };
}

function relationshipsChart({ relationships: { rows, tasks }, status }, width) {
  const names = rows.map((row) => row.name);
  const others = rows.flatMap((row, i) => row.similarity.filter((_, j) => i !== j));
  if (!others.some(Boolean)) return null;
  const [least, most] = [Math.min(...others), Math.max(...others)];
  // The colours span what differs: learned models often all correlate above 0.9.
  const [zmin, zmax] = most - least > 1e-3 ? [least, most] : [Math.min(least, 0), 1];
  const reach = Math.max(-zmin, zmax);
  const scale = zmin < -0.05 * reach
    ? { zmin: -reach, zmax: reach, colorscale: [[0, colour("opposed")], [0.5, colour("low")], [1, colour("high")]] }
    : { zmin, zmax, colorscale: [[0, colour("low")], [1, colour("high")]] };
  const height = Math.min(status.baselines.length ? 450 : 360, width - 90);
  const nearest = rows.map((row) => row.neighbours.slice(0, 3).map((each) => label(each.name)).join(", "));
  const text = rows.map((row, i) =>
    names.map((other) => `<b>${label(row.name)}</b> and <b>${label(other)}</b><br>Nearest to ${label(row.name)}: ${nearest[i] || "none"}`),
  );
  return {
    note: `Similarity, ordered by cluster${rows.length < tasks ? `; a sample of ${rows.length} of ${whole(tasks)}` : ""}`,
    height,
    pick: (point) => names[point.y],
    traces: [{
      type: "heatmap",
      z: rows.map((row) => row.similarity),
      text,
      ...scale,
      colorbar: { thickness: 9, outlinewidth: 0, len: 0.8, tickfont: { size: 10 } },
      hovertemplate: "%{z:.3f} between %{text}<extra></extra>",
    }],
    layout: {
      xaxis: axis({ visible: false, constrain: "domain" }),
      yaxis: nameAxis(names, height / 10.5, { autorange: "reversed", scaleanchor: "x", constrain: "domain" }),
    },
  };
}

function tuningChart({ history: { trials }, status }, width) {
  if (!trials.length) return null;
  const family = (trial) => [
    literal(trial.regularizer),
    `scale ${literal(trial.scale)}`,
    ...(trial.width ? [`width ${short(trial.width)}`] : []),
    ...(trial.ridge ? [`ridge ${short(trial.ridge / trial.lam, 1)} × lam`] : []),
  ].join(", ");
  const points = (some, looks) => ({
    x: some.map((trial) => trial.lam),
    y: some.map((trial) => trial.error),
    text: some.map(family),
    hovertemplate: "<b>%{y:.4g}</b> at lam %{x:.2~e}<br>%{text}<extra></extra>",
    ...looks,
  });
  const families = Map.groupBy(trials.toSorted((a, b) => a.lam - b.lam), family);
  const traces = [...families].map(([name, some]) =>
    points(some, { name, mode: "lines+markers", line: { width: 1.5 }, marker: { size: 5 } }),
  );
  const chosen = trials.filter((trial) => trial.chosen);
  const ring = { symbol: "circle-open", size: 15, color: colour("text"), line: { width: 2 } };
  traces.push(points(chosen, { mode: "markers", marker: ring, showlegend: false }));
  return {
    note: chosen.map((best) => `${status.activity === "tuning" ? "Best so far:" : "Chose"} lam ${scientific(best.lam)}, ${family(best)}`).join(""),
    traces,
    layout: {
      showlegend: width > 700,
      legend: { x: 1.02, y: 1 },
      colorway: ["accent", "local", "global", "good", "bad", "muted"].map(colour),
      xaxis: logAxis(trials.map((trial) => trial.lam), { title: titled("lam") }),
      yaxis: axis({ title: titled("cross-validated error") }),
    },
  };
}
