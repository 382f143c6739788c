import { byId, element, update } from "./dom.js";
import { CONTEXT_IS_FULL, Failure, UNREACHABLE, call, chunks } from "./server.js";

/** @typedef {{id: string, kind: string | null, loaded: boolean, context_length: number | null}} Model */

const REFRESH_MS = 2000;
/** A reader who is within this many pixels of the end is following the answer. */
const NEAR_THE_END = 24;
/** The codes of the errors that are over once the server is ready. */
const OUTAGES = ["not_ready", "draining"];

const keyForm = byId("key-form", HTMLFormElement);
const chatForm = byId("chat-form", HTMLFormElement);
const key = byId("key", HTMLInputElement);
const menu = byId("model", HTMLSelectElement);
const message = byId("message", HTMLTextAreaElement);
const send = byId("send", HTMLButtonElement);
const stop = byId("stop", HTMLButtonElement);
const transcript = byId("transcript", HTMLElement);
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

/**
 * The key stays in its field, and is never stored.
 * @type {(path: string, body?: string, signal?: AbortSignal) => Promise<Response>}
 */
function callWithKey(path, body, signal) {
  const headers = { authorization: `Bearer ${key.value.trim()}` };
  return call(path, { method: body === undefined ? "GET" : "POST", headers, body, signal });
}

/** @type {(failure: Failure | null) => void} */
function report(failure) {
  shownFailure = failure;
  if (failure?.code === "invalid_api_key") [keyForm.hidden, chatForm.hidden] = [false, true];
  const isFirstVisit = failure?.code === "invalid_api_key" && !key.value;
  update(problem, failure && !isFirstVisit ? [new Text(failure.message)] : []);
}

function showButtons() {
  [send.disabled, stop.disabled] = [running !== null || models.length === 0, running === null];
}

/** @returns {Promise<void>} */
async function listModels() {
  let hasRecovered;
  try {
    /** @type {{data: Model[]}} */
    const { data } = await (await callWithKey("v1/models")).json();
    // Only a POST names its origin, and so finds out whether the server takes this page's requests.
    mayPost ||= (await callWithKey("page/markdown", "")).ok;
    // A model's kind is unknown while its only worker restarts.
    models = data.filter(({ id, kind }) => kind === "chat" || (kind === null && models.some((known) => known.id === id)));
    hasRecovered = OUTAGES.includes(shownFailure?.code ?? "") && (await call("ready").then(Boolean, () => false));
  } catch (failure) {
    return report(failure instanceof Failure ? failure : new Failure({ code: UNREACHABLE }));
  }
  const chosen = models.find(({ id }) => id === menu.value) ?? models[0];
  const options = models.map(({ id, loaded }) => new Option(`${id} (${loaded ? "loaded" : "not loaded"})`, id));
  update(menu, chosen ? options : [new Option("no chat model is ready", "")]);
  if (menu.value !== (chosen?.id ?? "")) menu.value = chosen?.id ?? "";
  if (chatForm.hidden || hasRecovered || shownFailure?.code === UNREACHABLE) report(null);
  [keyForm.hidden, chatForm.hidden] = [true, false];
  showButtons();
}

/** @returns {Promise<void>} */
async function keepListing() {
  // Asking again would only fill the server's log with refusals.
  if (keyForm.hidden && shownFailure?.code !== "foreign_origin") await listModels();
  setTimeout(keepListing, REFRESH_MS);
}

/**
 * Keeps the newest text in view, unless the reader has scrolled up.
 * @type {(change: () => void) => void}
 */
function following(change) {
  const wasAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < NEAR_THE_END;
  change();
  if (wasAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

/**
 * The server renders it, to HTML that has no script, link or image. If it cannot, the text is shown as it is.
 * @type {(markdown: string) => Promise<Node[]>}
 */
async function rendered(markdown) {
  const html = await callWithKey("page/markdown", markdown).then((response) => response.text()).catch(() => null);
  if (html === null) return [element("p", "as-written", markdown)];
  const { content } = Object.assign(document.createElement("template"), { innerHTML: html });
  for (const block of content.querySelectorAll("pre")) {
    const frame = element("div", "code", element("button", "plain copy", "Copy"));
    block.replaceWith(frame);
    frame.append(block);
  }
  return [...content.childNodes];
}

/** One answer's bubble. */
class Answer {
  content = "";
  thought = element("p", "quiet as-written");
  text = element("div", "text");
  note = element("p", "quiet note", "Waiting for the model\u2026");
  bubble = element("div", "message assistant", this.thought, this.text, this.note);
  /** The renderings follow each other, and each takes all the text that has come. */
  rendering = Promise.resolve();
  renderedLength = 0;

  /** @param {{content?: string, reasoning_content?: string}} delta */
  add({ content, reasoning_content: thought }) {
    if (!content && !thought) return;
    this.say("");
    if (thought) following(() => this.thought.append(thought));
    this.content += content ?? "";
    this.rendering = this.rendering.then(async () => {
      if (this.renderedLength === this.content.length) return;
      this.renderedLength = this.content.length;
      const nodes = await rendered(this.content);
      following(() => update(this.text, nodes));
    });
  }

  /** @type {(note: string, mood?: string) => void} */
  say(note, mood = "quiet") {
    following(() => Object.assign(this.note, { textContent: note, className: `${mood} note` }));
  }
}

/** @type {(question: string, answer: Answer, signal: AbortSignal) => Promise<void>} */
async function stream(question, answer, signal) {
  const { id: model, context_length: context } = models.find(({ id }) => id === menu.value) ?? models[0];
  const asked = [...messages, { role: "user", content: question }];
  const body = JSON.stringify({ model, messages: asked, stream: true, stream_options: { include_usage: true } });
  let [wasCut, isFull, speed] = [false, false, ""];
  for await (const { choices, timings, usage } of chunks(await callWithKey("v1/chat/completions", body, signal))) {
    answer.add(choices?.[0]?.delta ?? {});
    wasCut ||= choices?.[0]?.finish_reason === "length";
    if (usage) isFull = usage.total_tokens >= (context ?? Infinity);
    if (timings) {
      const [first, rate] = [(timings.prompt_ms / 1000).toFixed(2), timings.predicted_per_second.toFixed(1)];
      speed = `${first} s for the prompt, then ${timings.predicted_n} tokens at ${rate} a second`;
    }
  }
  if (!wasCut) answer.say(speed);
  else answer.say(isFull ? `Cut off. ${CONTEXT_IS_FULL}` : "Cut off at the limit on an answer's length.", "warn");
}

/** @type {(question: string, signal: AbortSignal) => Promise<void>} */
async function ask(question, signal) {
  const [conversation, bubble, answer] = [messages, element("div", "message user as-written", question), new Answer()];
  transcript.append(bubble, answer.bubble);
  transcript.scrollTop = transcript.scrollHeight;
  chatForm.scrollIntoView({ block: "nearest" });
  try {
    await stream(question, answer, signal);
  } catch (failure) {
    if (!signal.aborted) report(failure instanceof Failure ? failure : new Failure({ code: UNREACHABLE }));
    const ending = signal.aborted ? "Stopped." : "The answer broke off.";
    answer.say(answer.content ? ending : `${ending} This turn is left out of the conversation.`, "warn");
    if (!answer.content && !answer.thought.hasChildNodes() && !message.value && conversation === messages) {
      [bubble, answer.bubble].forEach((node) => node.remove());
      setMessage(question);
    }
  }
  if (answer.content) conversation.push({ role: "user", content: question }, { role: "assistant", content: answer.content });
}

/** @type {(text: string) => void} */
function setMessage(text) {
  message.value = text;
  fitMessage();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight + message.offsetHeight - message.clientHeight}px`;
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

// The clipboard's newer interface is missing on a page that was opened by plain HTTP at an address.
transcript.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLElement && target.matches(".copy") && target.nextSibling)) return;
  getSelection()?.selectAllChildren(target.nextSibling);
  document.execCommand("copy");
});

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  listModels();
});

keepListing();
