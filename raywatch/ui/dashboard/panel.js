// Polls the server and draws the page. Ray's proxy buffers whole replies, which rules out streaming.

import { drawChart, drawTimeline } from "./charts.js";
import { $, el, get, update } from "./dom.js";
import { drawIncidents, drawWarnings, showIncident } from "./incidents.js";
import { drawRanks, judgeRanks } from "./ranks.js";
import { ENDED, causeName, clock, counted, duration, figure, joined, rankList, stepTime, whole } from "./words.js";

const POLL_MS = 1500;
const LIST_EVERY_MS = 5000;
const STATES = {
  starting: ["Starting", "busy"],
  waiting: ["Waiting for machines", "warn"],
  running: ["Training", "good"],
  recovering: ["Recovering", "warn"],
  held: ["Held for debugging", "bad"],
  paused: ["Paused", "warn"],
  finished: ["Finished", "good"],
  failed: ["Failed", "bad"],
  stopped: ["Stopped", "idle"],
  lost: ["Lost", "bad"],
};

let runs = [];
let listedAt = -Infinity;
let shown = null;
let chosenMetric = null;

const chosenId = () => (runs.find((run) => `#${run.id}` === location.hash) ?? runs[0])?.id;
const sentence = (text) => text && text[0].toUpperCase() + text.slice(1);

function stalledFor(run) {
  const seconds = run.stepped === null ? 0 : run.updated - Math.max(run.stepped, run.state_since);
  return seconds > Math.max(60, 10 * run.step_s) ? seconds : 0;
}

function health(run, ranks) {
  const last = run.incidents.at(-1);
  if (run.state !== "running") {
    const open = last?.downtime_s === null && ["recovering", "waiting", "held", "failed"].includes(run.state);
    const advice = run.state === "lost" && "Start the run again under the same name to go on.";
    const summary = open && !run.detail.includes(last.summary) && last.summary;
    return [sentence(run.detail), sentence(summary), open && last.needs_person && last.advice, advice].filter(Boolean).join("\n");
  }
  const troubled = ranks.filter((rank) => rank.trouble);
  let now = `All ${whole(ranks.length)} ranks are healthy.`;
  if (ranks.length < 2) now = ranks.length ? "Its one rank is healthy." : "";
  if (troubled.length > 1) now = `${sentence(rankList(troubled.map((rank) => rank.rank)))} need a look.`;
  if (troubled.length === 1) now = `Rank ${troubled[0].rank} needs a look (${troubled[0].trouble}).`;
  if (stalledFor(run)) now = `No step for ${duration(stalledFor(run), 0)}. ${troubled.length ? now : "Every rank answers."}`;
  const before = last
    ? `The last incident (${causeName(last.cause)}) was ${duration(run.updated - last.time, 0)} ago.`
    : "There has been no incident.";
  return [`${now} ${before}`, sentence(run.detail)].filter(Boolean).join("\n");
}

function drawVerdict(run, ranks) {
  const [label, usualTone] = STATES[run.state] ?? [run.state, "idle"];
  const worrying = stalledFor(run) || ranks.some((rank) => rank.tone === "bad");
  const tone = run.state === "running" && worrying ? "warn" : usualTone;
  const lasted = ENDED.includes(run.state) ? `${duration(run.state_s, 0)} ago` : `for ${duration(run.state_s, 0)}`;
  const text = health(run, ranks);
  document.title = `${run.name}: ${label} · raywatch`;
  update($("verdict"), [run.name, label, tone, lasted, text], () => [
    el("div", "headline", el("h1", "", run.name), el("span", `pill ${tone}`, label), el("span", "quiet", lasted)),
    text && el("p", "", text),
  ]);
}

function drawFigures(run) {
  const { totals, goodput, checkpoint } = run;
  const ended = ENDED.includes(run.state);
  const causes = Object.keys(totals.by_cause).map(causeName);
  const spares = run.spares ? `${run.spares_ready} of ${counted(run.spares, "spare")} ready` : "no spares";
  const saved = checkpoint && (ended ? clock(checkpoint.time, { day: false }) : `${duration(run.updated - checkpoint.time, 0)} ago`);
  const tiles = [
    goodput === null
      ? ["Goodput", "–", "from the first step on"]
      : ["Goodput", `${(goodput * 100).toFixed(1)}%`, `of ${duration(totals.wall_s, 0)}`, goodput < 0.9 ? "warn" : "good"],
    ["Lost to faults", duration(totals.lost_s, totals.lost_s ? 1 : 0), `${counted(totals.steps_redone, "step")} redone`],
    ["Incidents", whole(totals.incidents), causes.length > 2 ? `of ${causes.length} causes` : causes.join(", ") || "none"],
    ["Step", whole(run.step), joined(run.epoch !== null && `epoch ${run.epoch}`, run.step_s && `${stepTime(run.step_s)}/step`)],
    ["Workers", `${whole(run.ranks.length)} of ${whole(run.max_workers ?? 0)}`, ended ? "at the end" : spares],
    ["Last checkpoint", saved ?? "–", checkpoint ? `at step ${whole(checkpoint.step)}` : "none"],
  ];
  update($("figures"), tiles, () =>
    tiles.map(([title, value, below, tone = ""]) =>
      el("div", `figure ${tone}`, el("span", "quiet", title), el("b", "", value), el("span", "quiet", below)),
    ),
  );
}

function fillMenu(menu, options, value) {
  update(menu, options, () => options.map(([key, text]) => Object.assign(el("option", "", text), { value: key })));
  if (menu.value !== value) menu.value = value;
  menu.hidden = !options.length;
}

function drawCharts(run) {
  const names = Object.keys(run.series.metrics);
  const name = [chosenMetric, "loss", names.find((name) => /loss/i.test(name)), names[0]].find((name) => names.includes(name));
  fillMenu($("metric"), names.map((name) => [name, run.metrics[name] === null ? `${name} (now not finite)` : name]), name);
  const nothing = names.length ? "No finite value so far." : "Numbers given to ray.train.report appear here.";
  drawChart($("metric-chart"), run, run.series.metrics[name]?.points ?? [], { format: figure, nothing });
  drawChart($("step-chart"), run, run.series.step_s.points, { format: stepTime, nothing: "No step so far.", fromZero: true });
}

function draw() {
  document.querySelector("main").hidden = !shown;
  if (!shown) return;
  const { id, run } = shown;
  const ranks = judgeRanks(run);
  drawVerdict(run, ranks);
  drawFigures(run);
  drawRanks(ranks);
  drawIncidents(id, run);
  drawWarnings(run);
  drawTimeline($("timeline"), run, (incident) => showIncident(id, run, incident));
  drawCharts(run);
  update($("location"), run.location, () => run.location);
}

async function refresh() {
  try {
    if (!runs.length || performance.now() - listedAt > LIST_EVERY_MS) {
      runs = (await get("runs")).runs;
      listedAt = performance.now();
    }
    const id = chosenId();
    fillMenu($("runs"), runs.map((run) => [run.id, joined(run.name, run.state)]), id);
    $("empty").hidden = runs.length > 0;
    if (shown?.id !== id) shown = null;
    if (id) {
      // Named in the address, so that a newer run does not take the page from under its reader.
      history.replaceState(null, "", `#${id}`);
      const run = await get(`runs/${id}`);
      if (id !== chosenId()) return;
      shown = { id, run };
    }
    $("problem").hidden = true;
  } catch (error) {
    $("problem").textContent = `${error.message} ${shown ? `This is the run as of ${clock(shown.run.updated)}.` : ""}`;
    $("problem").hidden = false;
  }
  draw();
}

function setUpTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    const theme = localStorage.getItem("raywatch-theme") ?? (system.matches ? "dark" : "light");
    document.documentElement.dataset.theme = theme;
    $("theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
  };
  $("theme").onclick = () => {
    localStorage.setItem("raywatch-theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
    apply();
  };
  system.onchange = apply;
  apply();
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

$("runs").onchange = ({ target }) => (location.hash = target.value);
$("metric").onchange = ({ target }) => {
  chosenMetric = target.value;
  draw();
};
addEventListener("hashchange", refresh);
addEventListener("resize", draw);
poll();
setUpTheme();
