// Calls to the daemon, with every failure turned into a sentence for people.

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

export class Failure extends Error {
  /** @param {{message?: string, code: string | null}} detail */
  constructor({ message = "", code }) {
    super(SENTENCES.get(code ?? "") ?? `${message.charAt(0).toUpperCase()}${message.slice(1)}.`);
    this.code = code;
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
  throw error?.message ? new Failure(error) : unreachable();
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
