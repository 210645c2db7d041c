// Keeps `view` current from the coordinator, and says so when it cannot.
"use strict";

const POLL_MS = 1000;
const TIMEOUT_MS = 8000;
let lastHeard = null;
let refused = false;

// The credential leaves the address bar at once, and is kept for this tab only.
const given = new URLSearchParams(location.search).get("token");
if (given) sessionStorage.setItem("token", given);
history.replaceState(null, "", location.pathname);

// Null if there is no such thing, or if the coordinator is out of reach, which the page then shows.
async function ask(path, query = {}) {
  try {
    const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
      headers: { Authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` },
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (response.ok) return await response.json();
    if (response.status === 404) return null;
    refused = response.status === 401;
  } catch {
    // It has stopped, or the link is down: the next poll tries again.
  }
  showTrouble();
  return null;
}

function showTrouble() {
  const since = lastHeard ? ` This is how things stood at ${lastHeard.toLocaleTimeString()}.` : "";
  showConnection(refused ? "Not signed in" : "Disconnected", "bad");
  showNotice(refused
    ? `This page needs the operator's link, which the coordinator prints when it starts.${since}`
    : `The coordinator is not answering, and the page keeps trying.${since}`);
  document.title = "Disconnected · fedmocha";
}

function showNotice(text) {
  fill(find("#notice"), text);
  find("#notice").hidden = !text;
  find("main").classList.toggle("stale", Boolean(text));
}

const loadDevice = (name) => ask("device", { name });

async function loadStatus() {
  const asked = JSON.stringify(listing);
  const status = await ask("status", listing);
  if (status && asked === JSON.stringify(listing)) {
    view.status = status;
    lastHeard = new Date();
    showConnection("Live", "good");
    showNotice("");
    showStatus();
  }
  return status;
}

async function loadPart(name) {
  view[name] = (await ask(name)) ?? view[name];
  showCharts(name);
}

async function poll() {
  try {
    // A tab that nobody looks at costs the coordinator nothing.
    if (document.hidden && view.status) return;
    if (!(await loadStatus())) return;
    await Promise.all([...["history", "errors", "relationships"].map(loadPart), showOpenDevice()]);
  } finally {
    if (!refused) setTimeout(poll, POLL_MS);
  }
}

poll();
