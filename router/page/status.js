import { chart } from "./chart.js";
import { ago, byId, element, update } from "./dom.js";
import { call } from "./server.js";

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
 * @property {number | null} last_failure_age_seconds
 * @property {number} failures
 * @property {boolean} last_load_failed
 * @property {number | null} context
 * @property {number | null} resident_bytes
 * @property {number | null} local_memory_ratio
 * @property {string[] | null} placement_problems
 *
 * @typedef {{replica: number | null, prompt_tokens: number, prefilled_tokens: number, generated_tokens: number}} Request
 * @typedef {{version: string, draining: boolean, replicas: Replica[], requests: Request[]}} Status
 * @typedef {{waiting: number, refused: number, local_memory_ratio: number | null, speeds: Record<string, (number | null)[]>}} Point
 * @typedef {{capacity: number, step_seconds: number, points: Point[]}} Past
 */

const REFRESH_MS = 1000;

/** @type {{status: Status, time: number} | null} */
let lastStatus = null;
/** @type {{past: Past, time: number}} */
let lastPast = { past: { capacity: 150, step_seconds: 2, points: [] }, time: Date.now() };

/** @type {(count: number, noun: string) => string} */
const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
/** @type {(ratio: number) => string} */
const percent = (ratio) => `${(100 * ratio).toFixed(1)}%`;
/** @type {(rate: number) => string} */
const speed = (rate) => `${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`;

/** @type {(indexes: number[]) => string} */
function ranges(indexes) {
  const firsts = indexes.filter((index) => !indexes.includes(index - 1));
  const lasts = indexes.filter((index) => !indexes.includes(index + 1));
  return firsts.map((first, at) => (first === lasts[at] ? first : `${first}-${lasts[at]}`)).join(",");
}

/** @type {(replica: Replica, request: Request | undefined) => (Node | string)[]} */
function progress({ kernels }, request) {
  if (!request) return ["\u00a0"];
  const { prompt_tokens: max, prefilled_tokens: value, generated_tokens: generated } = request;
  if (generated > 0) return [`Answering: ${counted(generated, "token")} so far`];
  // An external runtime does not say how far it has come.
  if (kernels === "external") return [`Reading a prompt of ${counted(max, "token")}`];
  const bar = Object.assign(document.createElement("progress"), { max: Math.max(1, max), value });
  return [`Reading the prompt: ${value.toLocaleString()} of ${counted(max, "token")} `, bar];
}

/** @type {(replica: Replica, requests: Request[], age: number) => HTMLElement} */
function replicaCard(replica, requests, age) {
  const { resident_bytes: bytes, local_memory_ratio: local, last_failure_age_seconds: failureAge } = replica;
  const facts = Object.entries({
    Nodes: ranges(replica.nodes),
    CPUs: ranges(replica.cpus),
    Kernels: replica.kernels,
    Context: replica.context?.toLocaleString(),
    Memory: bytes === null ? null : `${(bytes / 2 ** 30).toFixed(1)} GiB`,
    Local: local === null ? null : percent(local),
    Helping: replica.lending_to === null ? null : `replica ${replica.lending_to}`,
    "Last failure": failureAge === null ? null : `${replica.last_failure}, ${ago(age + failureAge)} (${replica.failures} in all)`,
  }).flatMap(([name, value]) => (value ? [element("div", "", element("dt", "", name), element("dd", "", value))] : []));
  return element(
    "article",
    "replica",
    element("header", "", element("h3", "", `Replica ${replica.id}`), element("span", `badge ${replica.state}`, replica.state)),
    element("p", "quiet", replica.model),
    element("dl", "", ...facts),
    element("p", "progress", ...progress(replica, requests.find((request) => request.replica === replica.id))),
    ...(replica.placement_problems ?? []).map((problem) => element("p", "bad", `Misplaced: ${problem}`)),
  );
}

/** @type {(status: Status, age: number) => HTMLElement[]} */
function socketCards({ replicas, requests }, age) {
  /** @type {(replica: Replica) => string} */
  const place = ({ sockets }) => `${sockets.length > 1 ? "Sockets" : "Socket"} ${ranges(sockets)}`;
  return [...new Set(replicas.map(place))].map((name) => {
    const cards = replicas.filter((replica) => place(replica) === name).map((replica) => replicaCard(replica, requests, age));
    return element("div", "card", element("h2", "", name), element("div", "replicas", ...cards));
  });
}

/** @type {(past: Past, age: number) => HTMLElement[]} */
function charts({ capacity, step_seconds: step, points }, age) {
  /** @type {(title: string, read: (point: Point) => number | null, show: (value: number) => string) => HTMLElement} */
  const of = (title, read, show) => chart(title, points.map(read), { capacity, step, age }, show);
  const models = [...new Set(points.flatMap((point) => Object.keys(point.speeds)))].sort();
  const speeds = models.flatMap((model) =>
    ["Prefill", "Decode"].flatMap((name, phase) => {
      /** @type {(point: Point) => number | null} */
      const read = (point) => point.speeds[model]?.[phase] ?? null;
      return points.some((point) => read(point) !== null) ? [of(`${name}: ${model}`, read, speed)] : [];
    }),
  );
  return [
    of("Requests waiting", (point) => point.waiting, String),
    of(`Refused, every ${step} s`, (point) => point.refused, String),
    of("Worst local memory", (point) => point.local_memory_ratio, percent),
    ...speeds,
  ];
}

/**
 * The header's text and colour.
 * @type {(status: Status, past: Past | null) => [string, string]}
 */
function verdict({ draining, replicas }, past) {
  if (draining) return ["stopping", "warn"];
  if (replicas.length === 0) return ["fetching the models", "warn"];
  const wanted = replicas.filter((replica) => replica.state !== "unloaded" || replica.last_load_failed);
  const serving = wanted.filter(({ state }) => ["idle", "busy", "stopping"].includes(state));
  const usable = replicas.filter((replica) => !wanted.includes(replica) || serving.includes(replica));
  const unserved = new Set(replicas.map(({ model }) => model).filter((model) => usable.every((one) => one.model !== model)));
  const misplaced = replicas.filter((replica) => replica.placement_problems?.length).length;
  const refused = past?.points.slice(-60 / past.step_seconds).reduce((sum, point) => sum + point.refused, 0);
  const troubles = [
    ...[...unserved].map((model) => `none for ${model}`),
    ...(misplaced ? [`${misplaced} misplaced`] : []),
    ...(refused ? [`${counted(refused, "request")} refused in the last minute`] : []),
    // A server that has all the connections it may have still gives its status, but nothing else.
    ...(past ? [] : ["it answers only for its status"]),
  ];
  const strength = wanted.length ? `${serving.length} of ${wanted.length} replicas serving` : "ready to load a model";
  const hasFailed = replicas.some((one) => unserved.has(one.model) && (one.state === "down" || one.last_load_failed));
  const isWell = troubles.length === 0 && serving.length === wanted.length;
  return [[strength, ...troubles].join("; "), hasFailed ? "bad" : isWell ? "good" : "warn"];
}

/**
 * Takes `null` for what the server did not give this time.
 * @type {(status: Status | null, past: Past | null) => void}
 */
function show(status, past) {
  const time = Date.now();
  if (status) lastStatus = { status, time };
  if (past) lastPast = { past, time };
  const [text, mood] = status ? verdict(status, past) : ["the server does not answer", "bad"];
  const summary = byId("summary", HTMLElement);
  update(summary, [new Text(text)]);
  summary.className = `badge ${mood}`;
  byId("sockets", HTMLElement).classList.toggle("stale", !status);
  byId("charts", HTMLElement).classList.toggle("stale", !past);
  if (!lastStatus) return;
  const age = (time - lastStatus.time) / 1000;
  update(byId("age", HTMLElement), status ? [] : [new Text(`This is how it was ${ago(age)}.`)]);
  update(byId("version", HTMLElement), [new Text(lastStatus.status.version)]);
  update(byId("sockets", HTMLElement), socketCards(lastStatus.status, age));
  update(byId("charts", HTMLElement), charts(lastPast.past, (time - lastPast.time) / 1000));
}

/**
 * Cards come and go above the chat, and must not push a conversation off the screen.
 * @type {(change: () => void) => void}
 */
function keepingChatInPlace(change) {
  const top = () => byId("chat-form", HTMLElement).getBoundingClientRect().top;
  const before = top();
  change();
  if (before < innerHeight && byId("transcript", HTMLElement).hasChildNodes()) scrollBy(0, top() - before);
}

/** @returns {Promise<void>} */
async function refresh() {
  const signal = AbortSignal.timeout(5 * REFRESH_MS);
  const answers = ["status", "page/history"].map((path) => call(path, { signal }).then((response) => response.json()));
  const [status, past] = await Promise.all(answers.map((answer) => answer.catch(() => null)));
  keepingChatInPlace(() => show(status, past));
  setTimeout(refresh, REFRESH_MS);
}

refresh();
