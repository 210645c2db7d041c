// Shows a run that needs no coordinator: a report's, or the one that a live page was left with.
"use strict";

function showSaved({ details, ...saved }, label) {
  const byName = new Map(details.map((detail) => [detail.status.name, detail]));
  const ranked = details.map(({ status }) => status);
  source.device = (name) => byName.get(name);
  source.refresh = () => {
    const devices = listed(ranked, listing);
    view.status = { ...saved.status, devices: devices.slice(listing.offset, listing.offset + listing.limit), matching_devices: devices.length };
    showStatus();
  };
  Object.assign(view, saved);
  showConnection(label, "neutral");
  source.refresh();
  showCharts();
}

// As `Survey.listed` has it.
function listed(ranked, { match, order, lost_to: baseline }) {
  const wanted = match.trim().toLowerCase();
  const field = order.replace("-", "");
  const compare = field === "name" ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  const byField = ({ [field]: a }, { [field]: b }) =>
    a == null || b == null ? (a == null) - (b == null) : compare(a, b) * (order === field ? 1 : -1);
  const distance = ({ name }) => (name.toLowerCase() === wanted ? 0 : name.toLowerCase().endsWith(wanted) ? 1 : 2);
  return ranked
    .filter((device) => device.name.toLowerCase().includes(wanted) && (!baseline || device.lost_to.includes(baseline)))
    .sort((a, b) => distance(a) - distance(b) || byField(a, b));
}
