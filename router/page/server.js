// Calls to the daemon, with every failure turned into a sentence for people.

import { byId } from "./dom.js";

/**
 * @typedef {object} Chunk
 * @property {{delta: {content?: string, reasoning_content?: string}, finish_reason: string | null}[]} [choices]
 * @property {{predicted_n: number, predicted_per_second: number, prompt_ms: number}} [timings]
 * @property {{total_tokens: number} | null} [usage]
 * @property {{message: string, code: string | null}} [error]
 */

export const UNREACHABLE = "unreachable";
export const CONTEXT_IS_FULL = "The model's context is full. Press Clear to start a new conversation.";

/** By error code, where the server's own words are meant for programmers. */
const SENTENCES = new Map([
  ["invalid_api_key", "The server does not know this key."],
  ["context_length_exceeded", CONTEXT_IS_FULL],
  ["not_ready", "The model is not ready yet."],
  [UNREACHABLE, "The server cannot be reached."],
]);

/** The codes of the failures that pass by themselves. */
const OUTAGES = /^(not_ready|draining|replica_failed|(key_)?queue_\w+|too_many_\w+)$/;
/** Long enough to read a sentence. */
const LEAST_SHOWN_SECONDS = 3;

/** The key stays in its field, and is never stored. */
export const key = byId("key", HTMLInputElement);

export class Failure extends Error {
  /**
   * @param {{message?: string, code: string | null}} detail
   * @param {number} retrySeconds
   */
  constructor({ message = "", code }, retrySeconds = 0) {
    super(SENTENCES.get(code ?? "") ?? `${message.charAt(0).toUpperCase()}${message.slice(1)}.`);
    this.code = code;
    this.lastsUntil = Date.now() + 1000 * Math.max(retrySeconds, LEAST_SHOWN_SECONDS);
  }

  /**
   * To be asked once the server has answered again.
   * @returns {Promise<boolean>}
   */
  async isOver() {
    if (Date.now() < this.lastsUntil) return false;
    return this.code === UNREACHABLE || (OUTAGES.test(this.code ?? "") && call("ready").then(Boolean, () => false));
  }
}

/** @type {() => never} */
function unreachable() {
  throw new Failure({ code: UNREACHABLE });
}

/** @type {(path: string, options?: RequestInit) => Promise<Response>} */
export async function call(path, options) {
  const response = await fetch(path, options).catch(unreachable);
  if (response.ok) return response;
  // Any other body is a proxy's, which could not reach the daemon.
  const { error } = await response.json().catch(unreachable);
  throw error?.message ? new Failure(error, Number(response.headers.get("retry-after")) || 0) : unreachable();
}

/** @type {(path: string, body?: string, signal?: AbortSignal) => Promise<Response>} */
export function callWithKey(path, body, signal) {
  const headers = { authorization: `Bearer ${key.value.trim()}` };
  return call(path, { method: body === undefined ? "GET" : "POST", headers, body, signal });
}

/** @type {(response: Response) => AsyncGenerator<Chunk>} */
export async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const piece = (await reader?.read().catch(unreachable))?.value ?? unreachable();
    const lines = (unfinished + piece).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      /** @type {Chunk} */
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Failure(chunk.error);
      yield chunk;
    }
  }
}
