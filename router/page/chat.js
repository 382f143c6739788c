import { byId, update } from "./dom.js";
import { CONTEXT_IS_FULL, Failure, UNREACHABLE, callWithKey, chunks, key } from "./server.js";
import { Turn, transcript } from "./transcript.js";

/** @typedef {{id: string, kind: string | null, loaded: boolean, context_length: number | null}} Model */

const REFRESH_MS = 2000;

const keyForm = byId("key-form", HTMLFormElement);
const chatForm = byId("chat-form", HTMLFormElement);
const menu = byId("model", HTMLSelectElement);
const message = byId("message", HTMLTextAreaElement);
const send = byId("send", HTMLButtonElement);
const stop = byId("stop", HTMLButtonElement);
const problem = byId("problem", HTMLElement);

/** @type {{role: string, content: string}[]} */
let messages = [];
/** @type {Model[]} */
let models = [];
/** @type {AbortController | null} */
let running = null;
/** @type {Failure | null} */
let shownFailure = null;
let mayPost = false;

/** @type {(failure: unknown) => void} */
function report(failure) {
  shownFailure = failure === null || failure instanceof Failure ? failure : new Failure({ code: UNREACHABLE });
  const lacksKey = shownFailure?.code === "invalid_api_key";
  if (lacksKey) [keyForm.hidden, chatForm.hidden] = [false, true];
  const isFirstVisit = lacksKey && !key.value;
  update(problem, shownFailure && !isFirstVisit ? [new Text(shownFailure.message)] : []);
}

function showButtons() {
  [send.disabled, stop.disabled] = [running !== null || models.length === 0, running === null];
}

/** @returns {Promise<void>} */
async function listModels() {
  try {
    /** @type {{data: Model[]}} */
    const { data } = await (await callWithKey("v1/models")).json();
    // Only a POST names its origin, and so finds out whether the server takes this page's requests.
    mayPost ||= (await callWithKey("page/markdown", "")).ok;
    // A model's kind is unknown while its only worker restarts.
    models = data.filter(({ id, kind }) => kind === "chat" || (kind === null && models.some((known) => known.id === id)));
  } catch (failure) {
    // A server that is stopping takes no new connection, but finishes the answer.
    return running ? undefined : report(failure);
  }
  const chosen = models.find(({ id }) => id === menu.value) ?? models[0];
  const options = models.map(({ id, loaded }) => new Option(`${id} (${loaded ? "loaded" : "not loaded"})`, id));
  update(menu, chosen ? options : [new Option("no chat model is ready", "")]);
  if (menu.value !== (chosen?.id ?? "")) menu.value = chosen?.id ?? "";
  if (chatForm.hidden) report(null);
  [keyForm.hidden, chatForm.hidden] = [true, false];
  showButtons();
  const failure = shownFailure;
  if ((await failure?.isOver()) && failure === shownFailure) report(null);
}

function isShutOut() {
  return !keyForm.hidden || shownFailure?.code === "foreign_origin";
}

/** @returns {Promise<void>} */
async function keepListing() {
  // Asking again would only fill the server's log with refusals.
  if (!isShutOut()) await listModels();
  setTimeout(keepListing, REFRESH_MS);
}

/** @type {(question: string, turn: Turn, signal: AbortSignal) => Promise<void>} */
async function stream(question, turn, signal) {
  const { id: model, context_length: context } = models.find(({ id }) => id === menu.value) ?? models[0];
  const asked = [...messages, { role: "user", content: question }];
  const body = JSON.stringify({ model, messages: asked, stream: true, stream_options: { include_usage: true } });
  let [wasCut, isFull, speed] = [false, false, ""];
  for await (const { choices, timings, usage } of chunks(await callWithKey("v1/chat/completions", body, signal))) {
    turn.add(choices?.[0]?.delta ?? {});
    wasCut ||= choices?.[0]?.finish_reason === "length";
    if (usage) isFull = usage.total_tokens >= (context ?? Infinity);
    if (timings) {
      const [first, rate] = [(timings.prompt_ms / 1000).toFixed(2), timings.predicted_per_second.toFixed(1)];
      speed = `${first} s for the prompt, then ${timings.predicted_n} tokens at ${rate} a second`;
    }
  }
  if (!wasCut) turn.say(speed);
  else turn.say(isFull ? `Cut off. ${CONTEXT_IS_FULL}` : "Cut off at the limit on an answer's length.", "warn");
}

/** @type {(question: string, signal: AbortSignal) => Promise<void>} */
async function ask(question, signal) {
  const [conversation, turn] = [messages, new Turn(question)];
  keepButtonsInView();
  try {
    await stream(question, turn, signal);
  } catch (failure) {
    if (!signal.aborted) report(failure);
    const ending = signal.aborted ? "Stopped." : "The answer broke off.";
    turn.say(turn.answer ? ending : `${ending} This turn is left out of the conversation.`, "warn");
    if (turn.isEmpty && !message.value && conversation === messages) {
      turn.remove();
      setMessage(question);
    }
  }
  if (turn.answer) conversation.push({ role: "user", content: question }, { role: "assistant", content: turn.answer });
}

function keepButtonsInView() {
  chatForm.scrollIntoView({ block: "nearest" });
}

/** @type {(text: string) => void} */
function setMessage(text) {
  message.value = text;
  fitMessage();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight + message.offsetHeight - message.clientHeight}px`;
  keepButtonsInView();
}

chatForm.addEventListener("submit", async (event) => {
  event.preventDefault();
  const question = message.value;
  if (send.disabled || !question.trim()) return;
  running = new AbortController();
  report(null);
  showButtons();
  setMessage("");
  message.focus({ preventScroll: true });
  await ask(question, running.signal);
  running = null;
  showButtons();
});

stop.addEventListener("click", () => running?.abort());
message.addEventListener("input", fitMessage);
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  chatForm.requestSubmit();
});

byId("clear", HTMLButtonElement).addEventListener("click", () => {
  running?.abort();
  messages = [];
  transcript.replaceChildren();
  report(null);
});

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  listModels();
});

// Whoever comes back to the page may have changed the server's config.
addEventListener("focus", () => isShutOut() && listModels());

keepListing();
