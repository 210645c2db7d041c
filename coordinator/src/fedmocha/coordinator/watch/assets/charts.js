// Each chart is a function from data to {note, traces, layout}; to a note alone where words say it
// better; or to null where it does not apply.
"use strict";

const LABEL_LENGTH = 18;
const SERIES = 8;
const OUTCOMES = { r: "replied", p: "partial", l: "late", m: "missing" };
const SYMBOLS = { local: "circle", global: "diamond", intercepts: "square" };

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

// Plotly reads tags and entities in labels and hover texts.
const literal = (text) => text.replace(/[&<>]/g, (c) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[c]);

// The first way of shortening the names that fits, and tells as many of them apart as any does.
function labels(names) {
  const words = names.map((name) => name.match(/\p{L}+|\p{N}+|./gsu));
  const shared = (word) => names.length > 1 && /\p{L}{3}/u.test(word) && words.every((each) => each.includes(word));
  const clip = (word, most) => (/\p{L}/u.test(word) ? [...word].slice(0, most).join("") : word);
  const clipped = (most) => words.map((each) =>
    each.map((word) => (shared(word) ? "…" : clip(word, most))).join("").replace(/[-_ .]*…[-_ .…]*/g, "…"),
  );
  const windowed = (from) => names.map((name) => {
    const letters = [...name];
    const first = Math.max(Math.min(from, letters.length - LABEL_LENGTH + 2), 0);
    const last = first + LABEL_LENGTH - 2;
    return `${first ? "…" : ""}${letters.slice(first, last).join("")}${last < letters.length ? "…" : ""}`;
  });
  const longest = Math.max(...names.map((name) => name.length));
  const ways = [names, ...[Infinity, 6, 4, 3, 2].map(clipped), ...Array.from({ length: longest }, (_, i) => windowed(i))]
    .filter((way) => way.every((text) => [...text].length <= LABEL_LENGTH));
  return ways.reduce((best, way) => (new Set(way).size > new Set(best).size ? way : best)).map(literal);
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
  const ticktext = labels(names).filter((_, i) => i % step === 0);
  return axis({ tickvals, ticktext, tickfont: { size: 10 }, showgrid: false, ...settings });
}

function logAxis(values, settings) {
  const logs = values.filter((value) => value > 0).map(Math.log10);
  const wide = Math.max(...logs) - Math.min(...logs);
  const ticks = wide > 1.5 ? { dtick: Math.ceil(wide / 8), tickformat: ".0e" } : { tickformat: ".2~g", nticks: 4 };
  return axis({ type: "log", ...ticks, ...settings });
}

function errorAxis(measure, settings) {
  return axis({ tickformat: measure === "RMSE" ? ",~r" : "~%", ...settings });
}

function liveChart({ history: { live }, status }) {
  if (!live.length) return null;
  // Plotly knows no time zones, so it is given the reader's own clock.
  const local = (time) => new Date(1000 * (time - 60 * new Date(1000 * time).getTimezoneOffset())).toISOString().slice(0, 19);
  const trace = {
    x: live.map(({ time }) => local(time)),
    y: live.map(({ error }) => error),
    text: live.map(({ error, rows }) => `<b>${errorText(error, status.error_measure)}</b> on ${whole(rows)} rows`),
    mode: live.length < 40 ? "lines+markers" : "lines",
    line: { width: 2, color: colour("accent") },
    marker: { size: 5, color: colour("accent") },
    hovertemplate: "%{text}<extra></extra>",
  };
  return {
    note: "On all new rows, each scored before any training on it",
    height: 260,
    traces: [trace],
    layout: { hovermode: "x", xaxis: axis({ type: "date", showgrid: false, nticks: 5 }), yaxis: errorAxis(status.error_measure, { rangemode: "tozero" }) },
  };
}

function gapChart({ history: { rounds, timeline }, status }, width) {
  if (!applies("gap")) return null;
  if (!rounds.length) return { note: "It appears after the first round." };
  const own = rounds.filter((each) => each.activity === "training");
  const certified = (own.length ? own : rounds).some((each) => each.gap != null);
  const value = (each) => (certified ? each.gap : each.primal);
  const before = rounds.filter((each) => each.activity !== "training" && (certified || !own.length));
  if (![...before, ...own].some((each) => value(each) > 0)) return { note: "No gap is proven for this model." };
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
  const values = [...before, ...own].map(value);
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
  return Math.max(300, 13 * rows.length + (rows.length < status.device_count ? 140 : 56));
}

function roundAxis(span) {
  return axis({ title: titled("round"), showgrid: false, tickformat: ",d", ...(span < 8 && { dtick: 1 }) });
}

function timelineChart({ history: { timeline }, status }) {
  const { rounds, rows } = timeline;
  if (!rounds.length || !rows.length) return { note: "No round has closed yet." };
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
  if (!applies("errors")) return null;
  if (!errors.length) return { note: "No device has scored a model yet." };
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
  for (const { name, label } of status.baselines) {
    const marker = { color: colour(name), size: 8, line: { color: colour("card"), width: 1 }, symbol: SYMBOLS[name] };
    const looks = { mode: "markers", marker, cliponaxis: false, textposition: undefined };
    traces.push(series(label, (device) => device.baseline_errors[name], looks));
  }
  const sample = errors.length < status.device_count ? `; ${errors.length} of ${whole(status.device_count)} devices` : "";
  return {
    note: `${measure === "RMSE" ? measure : "Share wrong"} on ${held ? "test" : "training"} rows${sample}`,
    height: status.baselines.length ? 350 : 380,
    pick: (point) => names[point.x],
    traces,
    layout: {
      xaxis: nameAxis(names, (width - 90) / 14, { tickangle: -90 }),
      yaxis: errorAxis(measure, { rangemode: "nonnegative" }),
    },
  };
}

function relationshipsChart({ relationships: { rows, tasks } }, width) {
  if (!applies("relationships")) return null;
  const names = rows.map((row) => row.name);
  const others = rows.flatMap((row, i) => row.similarity.filter((_, j) => i !== j));
  if (!others.some(Boolean)) return { note: "None to show: there is no model yet, or it learns no relationships." };
  // The colours span what differs: learned models often all correlate above 0.9.
  const [zmin, zmax] = [Math.min(...others), Math.max(...others)];
  if (zmax - zmin < 1e-3) {
    return { note: `Every device is tied equally to every other, with a similarity of ${short(zmax)}, so there is no pattern to draw.` };
  }
  const reach = Math.max(-zmin, zmax);
  const scale = zmin < -0.05 * reach
    ? { zmin: -reach, zmax: reach, colorscale: [[0, colour("opposed")], [0.5, colour("low")], [1, colour("high")]] }
    : { zmin, zmax, colorscale: [[0, colour("low")], [1, colour("high")]] };
  const height = Math.min(380, width - 90);
  const nearest = rows.map((row) => row.neighbours.slice(0, 3).map((each) => literal(each.name)).join(", "));
  const text = rows.map((row, i) =>
    names.map((other) => `<b>${literal(row.name)}</b><br>and <b>${literal(other)}</b><br>Nearest to the first: ${nearest[i] || "none"}`),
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
      xaxis: axis({ visible: false }),
      yaxis: nameAxis(names, (height - 20) / 13, { autorange: "reversed" }),
    },
  };
}

function calibrationChart({ insights: { calibration: bins, calibration_note: note } }) {
  if (!applies("classes")) return null;
  if (!bins.length) return note ? { note } : null;
  const most = Math.max(...bins.map((bin) => bin.rows));
  const shares = { range: [-0.04, 1.04], tickformat: ".0%" };
  return {
    note,
    height: 260,
    traces: [
      { x: [0, 1], y: [0, 1], mode: "lines", line: { color: colour("muted"), width: 1, dash: "dot" }, hoverinfo: "skip" },
      {
        x: bins.map((bin) => bin.probability),
        y: bins.map((bin) => bin.observed),
        text: bins.map((bin) => whole(bin.rows)),
        mode: "lines+markers",
        line: { color: colour("accent"), width: 1.5 },
        marker: { size: bins.map((bin) => 5 + 11 * Math.sqrt(bin.rows / most)), opacity: 1 },
        hovertemplate: "Of %{text} rows at %{x:.0%}, <b>%{y:.0%}</b> came true<extra></extra>",
      },
    ],
    layout: {
      xaxis: axis({ title: titled("probability given"), ...shares }),
      yaxis: axis({ title: titled("share that came true"), ...shares }),
    },
  };
}

function validationChart({ history: { validation: points, tuning_measure: measure } }) {
  if (points.length < 2) return null;
  const best = points.reduce((a, b) => (b.error < a.error ? b : a));
  return {
    note: `Best with ${whole(best.trees)} trees, on held-out rows. The final forest learns from all rows, and may have more.`,
    traces: [{
      x: points.map(({ trees }) => trees),
      y: points.map(({ error }) => error),
      mode: points.length < 40 ? "lines+markers" : "lines",
      line: { width: 2, color: colour("accent") },
      marker: { size: 5, color: colour("accent") },
      hovertemplate: "<b>%{y:,.4~r}</b> with %{x} trees<extra></extra>",
    }],
    layout: {
      hovermode: "x",
      xaxis: axis({ title: titled("trees"), showgrid: false, tickformat: ",d" }),
      yaxis: axis({ title: titled(`${measure} on held-out rows`), tickformat: ",~r" }),
    },
  };
}

// The trials that differ only in lam, the chosen first and then the best. Those get a colour each.
function families(trials) {
  const better = (a, b) => b.chosen - a.chosen || a.error - b.error;
  return [...Map.groupBy(trials.toSorted(better), (trial) => trial.label)].map(([name, some], i) => ({
    name,
    best: some[0],
    points: some.filter((trial) => trial.lam).sort((a, b) => a.lam - b.lam),
    shade: i < SERIES ? `series-${i}` : "faint",
  }));
}

function tuningChart({ history: { trials, tuning_measure: measure }, status }) {
  if (!trials.length) return null;
  const all = families(trials);
  const { best } = all[0];
  const setting = [best.label, best.lam && `lam ${scientific(best.lam)}`].filter(Boolean).join(", ");
  const rest = all.length > SERIES ? ` The ${all.length - SERIES} worst settings are not listed.` : "";
  const beaten = trials.some((trial) => trial.error < best.error)
    ? " Another scored lower, but by too little: a weaker penalty, less sharing or a richer model must win by a margin."
    : "";
  const note = `${status.activity === "tuning" ? "Best so far:" : "Chose"} ${setting}, of ${whole(trials.length)} tried.${rest}${beaten}`;
  const lams = trials.map((trial) => trial.lam).filter(Boolean);
  if (!lams.length) return { note };
  const line = (some, looks) => ({
    x: some.map((trial) => trial.lam),
    y: some.map((trial) => trial.error),
    text: some.map((trial) => literal(trial.label)),
    hovertemplate: "<b>%{y:,.4~r}</b> at lam %{x:.2~e}<br>%{text}<extra></extra>",
    ...looks,
  });
  const traces = all.toReversed().map(({ points, best: only, shade }) => {
    const color = colour(shade);
    if (points.length) return line(points, { mode: "lines+markers", line: { width: 1.5, color }, marker: { size: 6 } });
    // A setting with no lam, such as trees, is a level to hold the others against.
    const across = [Math.min(...lams), Math.max(...lams)].map((lam) => ({ ...only, lam }));
    return line(across, { mode: "lines", line: { width: 1.5, color, dash: "dash" }, hovertemplate: "%{text}<extra></extra>" });
  });
  const ring = { symbol: "circle-open", size: 15, color: colour("text"), line: { width: 2 } };
  traces.push(line(best.lam ? [best] : [], { mode: "markers", marker: ring }));
  return {
    note,
    traces,
    layout: {
      xaxis: logAxis(lams, { title: titled("lam") }),
      yaxis: axis({ title: titled(`${measure} on held-out rows`), tickformat: ",~r" }),
    },
  };
}
