import { byId, element } from "./dom.js";

/**
 * @typedef {object} Chunk
 * @property {{delta: {content?: string, reasoning_content?: string}}[]} [choices]
 * @property {{predicted_n: number, predicted_per_second: number, prompt_ms: number}} [timings]
 * @property {{message: string}} [error]
 */

const keyForm = byId("key-form", HTMLFormElement);
const chatForm = byId("chat-form", HTMLFormElement);
const key = byId("key", HTMLInputElement);
const model = byId("model", HTMLSelectElement);
const message = byId("message", HTMLTextAreaElement);
const send = byId("send", HTMLButtonElement);
const transcript = byId("transcript", HTMLElement);
const problem = byId("problem", HTMLElement);

/** @type {{role: string, content: string}[]} */
let messages = [];
/** @type {AbortController | null} */
let running = null;

/**
 * The key stays in its field, and is never stored.
 * @type {(path: string, options?: RequestInit) => Promise<Response>}
 */
async function call(path, options) {
  const response = await fetch(path, { ...options, headers: { authorization: `Bearer ${key.value.trim()}` } });
  keyForm.hidden = response.status !== 401;
  chatForm.hidden = !keyForm.hidden;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

/** @type {(error: unknown) => void} */
function report(error) {
  const isExpected = error instanceof DOMException && error.name === "AbortError";
  const isFirstVisit = !keyForm.hidden && !key.value;
  if (!isExpected && !isFirstVisit) problem.textContent = error instanceof Error ? error.message : String(error);
}

/** @returns {Promise<void>} */
async function listModels() {
  /** @type {{data: {id: string}[]}} */
  const { data } = await (await call("v1/models")).json();
  model.replaceChildren(...data.map(({ id }) => new Option(id, id)));
  problem.textContent = "";
}

/** @type {(response: Response) => AsyncGenerator<Chunk>} */
async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const piece = (await reader?.read())?.value;
    if (piece === undefined) throw new Error("the answer broke off");
    const lines = (unfinished + piece).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

/** @type {(question: string, signal: AbortSignal) => Promise<void>} */
async function ask(question, signal) {
  const asked = [...messages, { role: "user", content: question }];
  const body = JSON.stringify({ model: model.value, messages: asked, stream: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reply = { role: "assistant", content: "" };
  messages = [...asked, reply];
  message.value = "";
  const [thought, text, note] = [element("p", "quiet"), element("p", "text"), element("p", "quiet")];
  transcript.append(
    element("div", "message user", element("p", "", question)),
    element("div", "message assistant", thought, text, note),
  );
  for await (const { choices, timings, error } of chunks(response)) {
    if (error) throw new Error(error.message);
    thought.textContent += choices?.[0].delta.reasoning_content ?? "";
    text.textContent = reply.content += choices?.[0].delta.content ?? "";
    if (timings) {
      const [first, rate] = [(timings.prompt_ms / 1000).toFixed(2), timings.predicted_per_second.toFixed(1)];
      note.textContent = `${first} s for the prompt, then ${timings.predicted_n} tokens at ${rate} a second`;
    }
    transcript.scrollTop = transcript.scrollHeight;
  }
}

chatForm.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  if (!message.value.trim()) return;
  [running, send.textContent, problem.textContent] = [new AbortController(), "Stop", ""];
  await ask(message.value, running.signal).catch(report);
  [running, send.textContent] = [null, "Send"];
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) chatForm.requestSubmit();
});

byId("clear", HTMLButtonElement).addEventListener("click", () => {
  running?.abort();
  messages = [];
  transcript.replaceChildren();
});

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  listModels().catch(report);
});

listModels().catch(report);
