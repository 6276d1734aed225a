// The timeline and the line charts. All share one time axis: from the run's start to its last update.

import { el, svg, withTip } from "./dom.js";
import { ENDED, causeName, clock, counted, duration, incidentTone, whole } from "./words.js";

const TICKS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800];

function timeAxis(run, left, right, y) {
  const start = Math.min(run.started, ...run.incidents.map((incident) => incident.time));
  const end = Math.max(ENDED.includes(run.state) ? run.state_since : run.updated, start + 1);
  const x = (time) => left + ((Math.min(Math.max(time, start), end) - start) / (end - start)) * (right - left);
  const wanted = ((end - start) * 84) / Math.max(right - left, 100);
  const gap = TICKS_S.find((seconds) => seconds >= wanted) ?? Math.ceil(wanted / 604800) * 604800;
  const zone = new Date(start * 1000).getTimezoneOffset() * 60;
  const labels = [];
  for (let time = Math.ceil((start - zone) / gap) * gap + zone; time <= end; time += gap) {
    if (x(time) < 30 || x(time) > right - 24) continue;
    const text = clock(time, { day: end - start > 86400, seconds: gap < 60 });
    labels.push(svg("text", { x: x(time), y, "text-anchor": "middle" }, gap >= 86400 ? text.split(",")[0] : text));
  }
  return { x, end, labels };
}

export function drawTimeline(box, run, showIncident) {
  const width = box.clientWidth;
  const { x, end, labels } = timeAxis(run, 0, width, 68);
  const described = (node, text) => Object.assign(node, { tip: text });
  const bars = run.attempts.flatMap((attempt) => {
    const [from, to] = [x(attempt.started), x(attempt.ended ?? end)];
    const steps = `steps ${whole(attempt.first_step)}–${whole(attempt.last_step ?? run.step)}`;
    const lasted = duration((attempt.ended ?? end) - attempt.started);
    const tip = `attempt ${attempt.attempt}: ${counted(attempt.workers, "worker")}, ${lasted}\n${steps}`;
    const name = [`attempt ${attempt.attempt} · ${steps}`, `attempt ${attempt.attempt}`].find(
      (text) => text.length * 6 + 28 < to - from,
    );
    return [
      described(svg("rect", { class: "attempt", x: from, y: 22, width: Math.max(to - from - 1, 1), height: 28, rx: 3 }), tip),
      name && svg("text", { class: "attempt-name", x: (from + to) / 2, y: 40, "text-anchor": "middle" }, name),
    ];
  });
  let labelledTo = -Infinity;
  const faults = run.incidents.map((incident) => {
    const ongoing = incident === run.incidents.at(-1) && incident.action !== "warn" && run.step <= incident.step + 1;
    const until = incident.downtime_s === null && ongoing ? end : incident.time + (incident.downtime_s ?? 0);
    const from = Math.min(x(incident.time), width - 3);
    const name = causeName(incident.cause);
    const labelAt = Math.min(from, width - name.length * 6.5);
    const labelled = labelAt > labelledTo;
    if (labelled) labelledTo = labelAt + name.length * 6.5 + 6;
    const group = svg(
      "g",
      { class: `fault ${incidentTone(incident)}` },
      svg("rect", { x: from, y: 18, width: Math.max(x(until) - from, 3), height: 36, rx: 1.5 }),
      svg("rect", { x: from - 4, y: 18, width: 11, height: 36, opacity: 0 }),
      labelled && svg("text", { x: labelAt, y: 12 }, name),
    );
    group.onclick = () => showIncident(incident);
    return described(group, `#${incident.id} at ${clock(incident.time)}\n${incident.summary.slice(0, 300)}`);
  });
  const track = svg("line", { class: "rule", x1: 0, x2: width, y1: 36, y2: 36 });
  box.replaceChildren(svg("svg", { height: 72, role: "img", "aria-label": "Attempts and incidents" }, track, bars, faults, labels));
  withTip(box, ({ target }) => target.tip ?? target.parentNode.tip);
}

function valueTicks(low, high) {
  if (high - low <= Math.abs(high) * 1e-9) [low, high] = [low - (Math.abs(low) / 10 || 1), high + (Math.abs(high) / 10 || 1)];
  const rough = high / 4 - low / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.ceil(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

/** `points` are [time, step, value]. */
export function drawChart(box, run, points, { format, nothing, fromZero = false }) {
  if (!points.length) {
    box.onpointermove = null;
    return box.replaceChildren(el("p", "nothing", nothing));
  }
  const values = points.map((point) => point[2]);
  const ticks = valueTicks(fromZero ? 0 : Math.min(...values), Math.max(...values) * (fromZero ? 1.05 : 1));
  const left = 10 + 6.2 * Math.max(...ticks.map((tick) => format(tick).length));
  const [right, top, bottom] = [box.clientWidth, 6, box.clientHeight - 22];
  const { x, labels } = timeAxis(run, left, right, bottom + 17);
  const y = (value) => bottom - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (bottom - top);
  const line = points.map(([time, , value]) => `${x(time).toFixed(1)},${y(value).toFixed(1)}`).join("L");
  const dot = svg("circle", { class: "dot", r: 4.5, cx: x(points.at(-1)[0]), cy: y(values.at(-1)) });
  const rules = ticks.flatMap((tick) => [
    svg("line", { class: "rule", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
    svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, format(tick)),
  ]);
  // Beyond a few dozen, the marks would hide the curve. The timeline still has them all.
  const marks = (run.incidents.length > 30 ? [] : run.incidents).map((incident) =>
    svg("line", { class: `mark ${incidentTone(incident)}`, x1: x(incident.time), x2: x(incident.time), y1: top, y2: bottom }),
  );
  const area = svg("path", { class: "area", d: `M${x(points[0][0])},${bottom}L${line}V${bottom}Z` });
  const curve = svg("path", { class: "curve", d: `M${line}` });
  const attributes = { height: box.clientHeight, role: "img", "aria-label": `Latest value: ${format(values.at(-1))}` };
  box.replaceChildren(svg("svg", attributes, rules, marks, area, curve, dot, labels));
  withTip(box, ({ clientX }) => {
    const distance = (point) => Math.abs(x(point[0]) - clientX + box.getBoundingClientRect().left);
    const [time, step, value] = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    dot.setAttribute("cx", x(time));
    dot.setAttribute("cy", y(value));
    return `${format(value)}\nstep ${whole(step)}, ${clock(time)}`;
  });
}
