// The live picture of the device, drawn from /status.

import { request } from "./api.js";
import { byId, element } from "./dom.js";

const POLL_MS = 1000; // each poll makes the engine wait for the device once
const HISTORY = 60;
const MAP_WIDTH = 768; // in canvas pixels, of which an expert gets at least one
const TALLEST_ROW = 12;

const speeds = Array(HISTORY).fill(0);
let previous = null;

async function poll() {
  try {
    const status = { ...(await (await request("status")).json()), at: performance.now() };
    const isSameRun = previous && previous.generated_tokens <= status.generated_tokens;
    draw(status, isSameRun ? previous : status);
    previous = status;
    showState("Ready", true);
  } catch (error) {
    previous = null;
    showState(error instanceof TypeError ? "The server does not answer." : error.message, false);
  }
}

function showState(text, isReady) {
  Object.assign(byId("state"), { textContent: text, className: isReady ? "ready" : "" });
}

function draw(now, before) {
  byId("model").textContent = `${now.model} · ${now.context.toLocaleString("en")} tokens of context`;
  byId("requests").textContent = `${now.requests.running} + ${now.requests.waiting}`;
  if (now === before) byId("plan").replaceChildren(...now.plan.map((line) => element("p", "", line)));
  else drawSpeed((1000 * (now.generated_tokens - before.generated_tokens)) / (now.at - before.at));
  drawMemory(now.bytes);
  drawLookups(now.lookups, before.lookups);
  drawExperts(now.resident_experts, before.resident_experts);
}

function drawSpeed(speed) {
  speeds.shift();
  speeds.push(speed);
  const top = Math.max(...speeds, 1);
  byId("speed").textContent = speed.toFixed(0);
  byId("speed-history").setAttribute("points", speeds.map((value, x) => `${x},${96 - (92 * value) / top}`).join(" "));
}

function drawMemory({ trunk, kv, experts }) {
  byId("memory-total").textContent = size(trunk + kv + experts);
  drawBar(byId("memory"), { Trunk: trunk, KV: kv, Experts: experts }, size);
}

// The latest interval in which there were any; until then, all since the server started.
function drawLookups(now, before) {
  const since = (kind) => now[kind] - (now === before ? 0 : before[kind]);
  const parts = { "Over the link": since("fetched"), "On the CPU": since("cpu"), Resident: since("hit") };
  const total = Object.values(parts).reduce((sum, count) => sum + count);
  if (!total) return;
  byId("hit-rate").textContent = percent(parts.Resident / total);
  byId("lookups").parentElement.hidden = false;
  drawBar(byId("lookups"), parts, (count) => percent(count / total));
}

function drawBar(bar, parts, format) {
  const [track, legend] = [element("div", "track"), element("div", "legend")];
  for (const [name, amount] of Object.entries(parts)) {
    track.appendChild(element("span", "")).style.flexGrow = amount;
    legend.append(element("span", "", `${name} ${format(amount)}`));
  }
  bar.replaceChildren(track, legend);
}

function drawExperts(layers, layersBefore) {
  const canvas = byId("experts");
  const experts = layers[0].length;
  const width = Math.ceil(MAP_WIDTH / experts);
  const height = Math.min(Math.ceil(MAP_WIDTH / 2 / layers.length), TALLEST_ROW);
  const gap = width > 4 ? 2 : 0;
  Object.assign(canvas, { width: experts * width, height: layers.length * height });
  const style = getComputedStyle(canvas);
  const [absent, resident, arrived] = ["--line", "--accent", "--amber"].map((name) => style.getPropertyValue(name));
  const pen = canvas.getContext("2d");
  layers.forEach((layer, row) => {
    [...layer].forEach((digit, column) => {
      pen.fillStyle = digit === "0" ? absent : layersBefore[row][column] === "1" ? resident : arrived;
      pen.fillRect(column * width, row * height, width - gap, height - 2);
    });
  });
  const count = layers.join("").replaceAll("0", "").length;
  byId("resident-total").textContent = `${count.toLocaleString("en")} · ${percent(count / experts / layers.length)}`;
}

function size(bytes) {
  return bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(0)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

function percent(share) {
  return `${(100 * share).toFixed(0)}%`;
}

for (;;) {
  if (!document.hidden && !byId("unlock").open) await poll();
  await new Promise((resume) => setTimeout(resume, POLL_MS));
}
