// Every element is built here, from text nodes and never from markup, so a run's text cannot become part of the page.

export const $ = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  const shown = children.flat().filter((child) => child || child === 0);
  node.append(...shown.map((child) => (typeof child === "string" ? plain(child) : child)));
  return node;
}

export const el = (tag, classes, ...children) =>
  fill(document.createElement(tag), classes ? { class: classes } : {}, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const plain = (text) => text.replace(/\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\u202a-\u202e\u2066-\u2069]/g, "");

/** Rebuild a node only when its data has changed, so that a selection or a scroll position survives updates. */
export function update(node, data, build) {
  const signature = JSON.stringify(data);
  if (node.signature === signature) return;
  node.signature = signature;
  node.replaceChildren(...[build()].flat().filter(Boolean));
}

/** Show what `describe(event)` returns beside the pointer while that is over the node. */
export function withTip(node, describe) {
  const tip = $("tip");
  node.onpointermove = (event) => {
    const text = describe(event);
    tip.hidden = !text;
    if (!text) return;
    tip.textContent = plain(text);
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.max(4, event.clientY - tip.offsetHeight - 12)}px`;
  };
  node.onpointerleave = () => (tip.hidden = true);
}

export async function get(path) {
  let response;
  try {
    response = await fetch(`api/${path}`, { signal: AbortSignal.timeout(20000) });
  } catch {
    throw new Error("raywatch dashboard does not answer.");
  }
  if (response.ok) return response.json();
  if ([401, 403].includes(response.status)) throw new Error("Sign in on Ray's dashboard, at this address's front page.");
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error ?? "raywatch dashboard does not answer.");
}
