// Fills `view` from the data that the report carries.
"use strict";

const { details, ...saved } = JSON.parse(find("#data").textContent);

const loadDevice = (name) => details.find((detail) => detail.status.name === name);

function loadStatus() {
  const match = listing.match.toLowerCase();
  const devices = details.map(({ status }) => status).filter(({ name }) => name.toLowerCase().includes(match));
  const matching = match ? devices.length : saved.status.device_count;
  view.status = { ...saved.status, devices: devices.slice(0, listing.limit), matching_devices: matching };
  showStatus();
}

Object.assign(view, saved);
showConnection("Report", "neutral");
loadStatus();
