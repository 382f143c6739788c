import { chart } from "./chart.js";
import { byId, element } from "./dom.js";

/**
 * @typedef {object} Replica
 * @property {number} id
 * @property {string} model
 * @property {string} state
 * @property {number[]} sockets
 * @property {number[]} nodes
 * @property {number[]} cpus
 * @property {number | null} lending_to
 * @property {string | null} kernels
 * @property {string | null} last_failure
 * @property {number | null} context
 * @property {number | null} resident_bytes
 * @property {number | null} local_memory_ratio
 * @property {string[] | null} placement_problems
 *
 * @typedef {{version: string, draining: boolean, replicas: Replica[]}} Status
 * @typedef {"waiting" | "prefill" | "decode" | "local_memory_ratio"} Series
 * @typedef {{capacity: number, points: Record<Series, number | null>[]}} Past
 */

const REFRESH_MS = 1000;

/** @type {(ratio: number) => string} */
const percent = (ratio) => `${(100 * ratio).toFixed(1)}%`;
/** @type {(rate: number) => string} */
const speed = (rate) => `${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`;

/** @type {[string, Series, (value: number) => string][]} */
const CHARTS = [
  ["Requests waiting", "waiting", String],
  ["Prefill, per replica", "prefill", speed],
  ["Decode, per replica", "decode", speed],
  ["Local memory, worst replica", "local_memory_ratio", percent],
];

/** @type {(indexes: number[]) => string} */
function ranges(indexes) {
  const firsts = indexes.filter((index) => !indexes.includes(index - 1));
  const lasts = indexes.filter((index) => !indexes.includes(index + 1));
  return firsts.map((first, at) => (first === lasts[at] ? first : `${first}-${lasts[at]}`)).join(",");
}

/** @type {(replica: Replica) => HTMLElement} */
function replicaCard(replica) {
  const { resident_bytes: bytes, local_memory_ratio: local } = replica;
  const facts = Object.entries({
    Nodes: ranges(replica.nodes),
    CPUs: ranges(replica.cpus),
    Kernels: replica.kernels,
    Context: replica.context?.toLocaleString(),
    Memory: bytes === null ? null : `${(bytes / 2 ** 30).toFixed(1)} GiB`,
    Local: local === null ? null : percent(local),
    Helping: replica.lending_to === null ? null : `replica ${replica.lending_to}`,
    "Last failure": replica.last_failure,
  }).flatMap(([name, value]) => (value ? [element("div", "", element("dt", "", name), element("dd", "", value))] : []));
  return element(
    "article",
    "replica",
    element("header", "", element("h3", "", `Replica ${replica.id}`), element("span", `badge ${replica.state}`, replica.state)),
    element("p", "quiet", replica.model),
    element("dl", "", ...facts),
    ...(replica.placement_problems ?? []).map((problem) => element("p", "bad", `Misplaced: ${problem}`)),
  );
}

/** @type {(replicas: Replica[]) => HTMLElement[]} */
function socketCards(replicas) {
  /** @type {(replica: Replica) => string} */
  const place = ({ sockets }) => `${sockets.length > 1 ? "Sockets" : "Socket"} ${ranges(sockets)}`;
  return [...new Set(replicas.map(place))].map((name) => {
    const cards = replicas.filter((replica) => place(replica) === name).map(replicaCard);
    return element("div", "card", element("h2", "", name), element("div", "replicas", ...cards));
  });
}

/** @type {(text: string, mood: string) => void} */
function summarize(text, mood) {
  const summary = byId("summary", HTMLElement);
  // A screen reader would say it again each second.
  if (summary.textContent !== text) Object.assign(summary, { textContent: text, className: `badge ${mood}` });
}

/** @type {(status: Status, past: Past) => void} */
function show({ version, draining, replicas }, { capacity, points }) {
  const wanted = replicas.filter(({ state }) => state !== "unloaded");
  const serving = wanted.filter(({ state }) => state !== "loading" && state !== "down").length;
  if (draining) summarize("stopping", "warn");
  else if (replicas.length === 0) summarize("fetching the models", "warn");
  else if (wanted.length === 0) summarize("ready to load a model", "good");
  else summarize(`${serving} of ${wanted.length} replicas serving`, serving === wanted.length ? "good" : "warn");
  byId("version", HTMLElement).textContent = version;
  byId("sockets", HTMLElement).replaceChildren(...socketCards(replicas));
  byId("charts", HTMLElement).replaceChildren(
    ...CHARTS.map(([title, series, format]) => chart(title, points.map((point) => point[series]), capacity, format)),
  );
}

/** @returns {Promise<void>} */
async function refresh() {
  try {
    const signal = AbortSignal.timeout(5 * REFRESH_MS);
    const answers = ["status", "page/history"].map(async (path) => (await fetch(path, { signal })).json());
    const [status, past] = await Promise.all(answers);
    show(status, past);
  } catch {
    summarize("the server does not answer", "bad");
  }
  setTimeout(refresh, REFRESH_MS);
}

refresh();
