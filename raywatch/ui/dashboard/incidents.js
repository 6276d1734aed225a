// The lists of incidents and of warnings.

import { $, el, get, update } from "./dom.js";
import { causeName, clock, counted, duration, incidentTone, joined, rankList, whole } from "./words.js";

const FIRST_SHOWN = 10;
const ACTIONS = {
  restart: ["restarting", "restarted"],
  move: ["moving", "moved"],
  resize: ["resizing", "resized"],
  hold: ["held for debugging", "held for debugging"],
  warn: ["warned", "warned"],
  wait: ["waiting", "waited"],
  gave_up: ["gave up", "gave up"],
};

// By run and incident. An entry outlives updates, so that it stays open while somebody reads it.
const entries = new Map();
let showAll = false;

const keyOf = (runId, incident) => `${runId} ${incident.attempt} ${incident.id}`;

function heading(incident, current) {
  const { downtime_s: downtime, steps_redone: redone } = incident;
  const cost = joined(downtime !== null && `${duration(downtime)} down`, redone !== null && `${counted(redone, "step")} redone`);
  const action = ACTIONS[incident.action]?.[current && downtime === null ? 0 : 1] ?? incident.action;
  return el(
    "summary",
    "",
    el(
      "div",
      "labels",
      el("span", `pill ${incidentTone(incident)}`, causeName(incident.cause)),
      incident.needs_person && el("span", "pill warn", "needs a person"),
      el("span", "quiet", joined(`#${incident.id}`, clock(incident.time), action)),
    ),
    el("span", "cost", cost),
    el("p", "", incident.summary),
  );
}

const DOWNTIME_PARTS = {
  detection_s: "detection",
  rescue_s: "rescue",
  start_s: "start",
  setup_s: "your set-up",
  restore_s: "restore",
  first_step_s: "first step",
};

function downtime(split) {
  const parts = split ? Object.entries(DOWNTIME_PARTS) : [];
  return joined(parts.map(([key, name]) => `${name} ${duration(split[key] ?? 0, split[key] >= 1 ? 1 : 2)}`));
}

function body(incident, stacks) {
  const section = (title, tag, text) => (text ? [el("h3", "", title), el(tag, "", text)] : []);
  const facts = joined(
    rankList(incident.ranks),
    incident.node,
    `attempt ${incident.attempt}`,
    `step ${whole(incident.step)}`,
    incident.detection_s !== null && `noticed after ${duration(incident.detection_s)}`,
    incident.resumed_step !== null && `went on from step ${whole(incident.resumed_step)}`,
  );
  return el(
    "div",
    "",
    el("p", "quiet", facts),
    section("Downtime", "p", downtime(incident.downtime_split)),
    section("Note", "p", incident.note),
    section("What to do", "p", incident.advice),
    section("Evidence", "pre", incident.evidence.join("\n")),
    section("Stacks", "pre", stacks),
  );
}

function entry(runId, incident, current) {
  const key = keyOf(runId, incident);
  if (!entries.has(key)) entries.set(key, el("details", "incident"));
  const node = entries.get(key);
  // The status holds only the latest stacks. Older ones are read from the journal when they are asked for.
  node.stacks ||= incident.stacks;
  const draw = (instead = incident.has_stacks && "Reading the journal…") => {
    const stacks = node.stacks || instead;
    update(node, [{ ...incident, stacks }, current], () => [heading(incident, current), body(incident, stacks)]);
  };
  node.ontoggle = async () => {
    if (!node.open || node.stacks || !incident.has_stacks) return;
    node.problem = undefined;
    try {
      node.stacks = (await get(`runs/${runId}/incidents/${incident.id}`)).stacks;
    } catch (error) {
      node.problem = `${error.message} Close and open this incident to try again.`;
    }
    draw(node.problem);
  };
  draw(node.problem);
  return node;
}

export function drawIncidents(runId, run) {
  const shown = run.incidents.slice(showAll ? 0 : -FIRST_SHOWN).reverse();
  const recovering = ["recovering", "waiting", "held", "running"].includes(run.state);
  const nodes = shown.map((incident, index) => entry(runId, incident, recovering && index === 0));
  const keys = shown.map((incident) => keyOf(runId, incident));
  for (const key of entries.keys()) if (!keys.includes(key)) entries.delete(key);
  update($("incidents"), keys, () => (nodes.length ? nodes : el("p", "nothing", "None so far.")));
  const total = run.totals.incidents;
  $("incident-count").textContent = shown.length < total ? `the last ${shown.length} of ${whole(total)}` : "";
  $("more").hidden = shown.length === run.incidents.length;
  $("more").textContent = `Show ${run.incidents.length - shown.length} more`;
  $("more").onclick = () => {
    showAll = true;
    drawIncidents(runId, run);
  };
}

export function showIncident(runId, run, incident) {
  showAll ||= !entries.has(keyOf(runId, incident));
  drawIncidents(runId, run);
  const node = entries.get(keyOf(runId, incident));
  node.open = true;
  node.scrollIntoView({ block: "center" });
}

export function drawWarnings(run) {
  const item = (label, tone, about, text) =>
    el("div", "warning", el("div", "labels", el("span", `pill ${tone}`, label), el("span", "quiet", about)), el("p", "", text));
  update($("warnings"), [run.warnings, run.notes], () => {
    const warnings = run.warnings.toSorted((a, b) => b.first - a.first).map((warning) => {
      const about = joined(clock(warning.last), rankList(warning.ranks), warning.count > 1 && counted(warning.count, "time"));
      return item(warning.nccl ? "NCCL" : "raywatch", "warn", about, warning.nccl ? el("code", "", warning.message) : warning.message);
    });
    const notes = run.notes.toReversed().map((note) => item("note", "idle", clock(note.time), note.message));
    return [...(warnings.length ? warnings : [el("p", "nothing", "None, from NCCL or from raywatch.")]), ...notes];
  });
}
