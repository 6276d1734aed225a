// The grid of ranks: a card each in a small run; in a large one a cell each, and cards for those that stand out.

import { $, el, update, withTip } from "./dom.js";
import { ENDED, counted, duration, joined, whole } from "./words.js";

const MOST_CARDS = 16;
const MOST_STANDOUTS = 8;
const LATE_HEARTBEAT_S = 2;
const TONES = { bad: "silent or faulty", warn: "needs a look", busy: "in another phase", good: "training", idle: "last seen" };

let picked = null;

/** Each rank with a `tone`, and with its `trouble` in words if it has any. */
export function judgeRanks(run) {
  const steps = run.ranks.map((rank) => rank.step ?? 0).sort((a, b) => a - b);
  const usual = steps[steps.length >> 1];
  // Heartbeats are not taken at one instant, so healthy ranks differ by the steps that fit between two of them.
  const slack = 1 + LATE_HEARTBEAT_S / (run.step_s || 1);
  const judge = ({ gpu, heartbeat_age_s: age, phase, step }) => {
    if (ENDED.includes(run.state)) return ["idle"];
    if (gpu?.fault) return ["bad", gpu.fault];
    if (age > LATE_HEARTBEAT_S) return ["bad", `silent for ${duration(age)}`];
    if (phase === "dead") return ["bad", "its process has died"];
    if (phase === "failed") return ["bad", "its function raised"];
    if (phase === "paused") return ["warn", "paused in a debugger"];
    if (step !== null && usual - step > slack) return ["warn", `${counted(usual - step, "step")} behind`];
    // A card at its power cap is a card in full use.
    const throttling = (gpu?.throttling ?? []).filter((reason) => !reason.includes("power cap"));
    if (throttling.length) return ["warn", `throttled: ${throttling.join(", ")}`];
    return [["step", "report"].includes(phase) ? "good" : "busy"];
  };
  return run.ranks.map((rank) => {
    const [tone, trouble] = judge(rank);
    return { ...rank, tone, trouble };
  });
}

const phaseName = (rank) => rank.phase.replaceAll("_", " ");

const progress = (rank) =>
  joined(
    rank.step !== null && `step ${whole(rank.step)}`,
    rank.heartbeat_age_s !== null && rank.tone !== "idle" && `heartbeat ${duration(rank.heartbeat_age_s)} ago`,
  );

function gpuFacts(gpu) {
  const gib = (bytes) => Math.round(bytes / 2 ** 30);
  return joined(
    gpu.utilization != null && `GPU ${Math.round(gpu.utilization)}%`,
    gpu.memory_used != null && gpu.memory_total && `${gib(gpu.memory_used)}/${gib(gpu.memory_total)} GiB`,
    gpu.power_w != null && `${Math.round(gpu.power_w)} W`,
  );
}

function describe(rank) {
  const { gpu } = rank;
  return [
    joined(`rank ${rank.rank}`, rank.node, rank.pid && `pid ${rank.pid}`),
    joined(phaseName(rank), progress(rank)),
    gpu && joined(gpu.name, gpu.tensor_activity != null && `tensor cores ${Math.round(gpu.tensor_activity)}%`),
    gpu && gpuFacts(gpu),
    rank.trouble,
    ...(gpu?.notes ?? []),
  ]
    .filter(Boolean)
    .join("\n");
}

function card(rank) {
  const level = el("i");
  level.style.width = `${rank.gpu?.utilization ?? 0}%`;
  const node = el(
    "div",
    `rank ${rank.tone}`,
    el("div", "", el("b", "", `rank ${rank.rank}`), el("span", "quiet", rank.node), el("span", "pill", phaseName(rank))),
    el("div", "quiet", progress(rank)),
    rank.gpu && el("div", "quiet", rank.gpu.utilization != null && el("span", "meter", level), gpuFacts(rank.gpu)),
    rank.trouble && el("div", "trouble", rank.trouble),
  );
  return Object.assign(node, { rank });
}

function drawCells(box, ranks) {
  update(box, ranks.map((rank) => [rank.rank, rank.node]), () => {
    const nodes = new Map();
    box.cells = ranks.map((rank) => {
      if (!nodes.has(rank.node)) nodes.set(rank.node, el("div", "node"));
      return nodes.get(rank.node).appendChild(el("div"));
    });
    return [...nodes.values()];
  });
  ranks.forEach((rank, index) => {
    const cell = box.cells[index];
    const classes = `cell ${rank.tone}${rank.rank === picked ? " picked" : ""}`;
    cell.rank = rank;
    if (cell.className !== classes) cell.className = classes;
  });
}

function standouts(ranks) {
  const troubled = ["bad", "warn"].flatMap((tone) => ranks.filter((rank) => rank.tone === tone));
  // One of each node first, so that the ranks of a silent node do not hide trouble elsewhere.
  const nodes = new Set();
  const firsts = troubled.filter((rank) => !nodes.has(rank.node) && nodes.add(rank.node));
  const worst = [...new Set([...firsts, ...troubled])].slice(0, MOST_STANDOUTS);
  const shown = [...new Set([...ranks.filter((rank) => rank.rank === picked), ...worst])];
  const title = troubled.length > MOST_STANDOUTS ? `${MOST_STANDOUTS} of the ${whole(troubled.length)} that stand out` : "Standing out";
  return shown.length ? [el("h3", "", troubled.length ? title : "Selected"), el("div", "", shown.map(card))] : [];
}

export function drawRanks(ranks) {
  const box = $("ranks");
  const many = ranks.length > MOST_CARDS;
  box.className = many ? `cells${ranks.length > 1024 ? " dense" : ""}` : "cards";
  if (many) drawCells(box, ranks);
  else update(box, ranks, () => (ranks.length ? ranks.map(card) : el("p", "nothing", "No worker is running.")));
  $("standouts").replaceChildren(...(many ? standouts(ranks) : []));

  const nodes = new Set(ranks.map((rank) => rank.node)).size;
  const busy = ranks.map((rank) => rank.gpu?.utilization).filter((value) => value != null);
  $("rank-count").textContent = joined(
    ranks.length && `${whole(ranks.length)} on ${counted(nodes, "node")}`,
    busy.length && `GPUs ${Math.round(busy.reduce((sum, value) => sum + value) / busy.length)}% busy on average`,
  );
  const counts = Object.keys(TONES).map((tone) => [tone, ranks.filter((rank) => rank.tone === tone).length]);
  const present = counts.filter(([, count]) => count).reverse();
  $("rank-legend").replaceChildren(...present.map(([tone, count]) => el("span", tone, `${whole(count)} ${TONES[tone]}`)));

  const under = (event) => event.target.closest(".cell, .rank")?.rank;
  for (const node of [box, $("standouts")]) withTip(node, (event) => under(event) && describe(under(event)));
  box.onclick = (event) => {
    if (!many || !under(event)) return;
    picked = picked === under(event).rank ? null : under(event).rank;
    drawRanks(ranks);
  };
}
