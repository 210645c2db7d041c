// Keeps `view` current from the coordinator, and says so when it cannot.
"use strict";

const POLL_MS = 1000;
const TIMEOUT_MS = 8000;
let lastHeard = null;
let ended = false;
let ending = null;

// The credential leaves the address bar at once, and is kept for this tab only.
const given = new URLSearchParams(location.search).get("token");
if (given) sessionStorage.setItem("token", given);
history.replaceState(null, "", "live");
const token = sessionStorage.getItem("token");
let refused = !token;

// Null if there is no such thing, or if the coordinator is out of reach, which the page then shows.
async function ask(path, query = {}) {
  try {
    const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
      headers: { Authorization: `Bearer ${token}` },
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    const answer = response.ok ? await response.json() : null;
    if (ended || answer) return ended ? null : answer;
    if (response.status === 404) return null;
    refused = response.status === 401;
  } catch {
    // It has stopped, or the link is down: the next poll tries again.
  }
  if (!ended) showTrouble();
  return null;
}

function showTrouble() {
  const since = lastHeard ? ` This is how things stood at ${lastHeard.toLocaleTimeString()}.` : "";
  showConnection(refused ? "Not signed in" : "Disconnected", "bad");
  showNotice(refused
    ? `This page needs the operator's link, which \`fedmocha status --state DIR --link\` prints.${since}`
    : `The coordinator is not answering, and the page keeps trying.${since}`);
  document.title = "Disconnected · fedmocha";
}

function showNotice(text) {
  fill(find("#notice"), ...prose(text));
  find("#notice").hidden = !text;
  find("main").classList.toggle("stale", Boolean(text));
}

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
  const part = await ask(name);
  if (!part) return;
  view[name] = part;
  showCharts(name);
}

const endingSocket = () => new WebSocket(new URL("api/ending", location.href).href.replace("http", "ws"));

// A coordinator that exits with its run finished leaves the result here, even in a hidden tab.
function awaitEnding() {
  ending = endingSocket();
  ending.addEventListener("open", () => ending.send(token));
  ending.addEventListener("message", ({ data }) => {
    ended = true;
    showNotice("");
    showSaved(JSON.parse(data), "Ended");
  });
  // One that never opened is not tried again: some proxies carry no WebSocket.
  ending.addEventListener("open", () => ending.addEventListener("close", () => (ending = null)));
}

// Whether a coordinator has started again in the place of one that ended. The one that is ending
// may still answer, but takes no new connection, so it is a WebSocket that asks.
async function isBack() {
  if (ending) return false;
  const socket = endingSocket();
  const opened = await new Promise((resolve) => Object.assign(socket, { onopen: () => resolve(true), onclose: () => resolve(false) }));
  socket.close();
  if (opened) follow();
  return opened;
}

function follow() {
  ended = false;
  Object.assign(source, { refresh: loadStatus, device: (name) => ask("device", { name }) });
}

async function poll() {
  try {
    // A tab that nobody looks at costs the coordinator nothing.
    if (document.hidden && view.status) return;
    if (ended && !(await isBack())) return;
    if (!(await loadStatus())) return;
    if (!ending) awaitEnding();
    await Promise.all([...["history", "errors", "relationships", "insights"].map(loadPart), showOpenDevice()]);
  } finally {
    if (!refused) setTimeout(poll, POLL_MS);
  }
}

follow();
if (refused) showTrouble();
else poll();
