// The conversation as it is shown.

import { byId, element, update } from "./dom.js";
import { callWithKey } from "./server.js";

const LEAST_PAUSE_MS = 50;
/** Each rendering takes the whole answer, so a longer one is rendered less often. */
const MOST_RENDERED_PER_MS = 100;

export const transcript = byId("transcript", HTMLElement);
let followedTo = 0;

/**
 * Keeps the newest text in view, unless the reader has scrolled up.
 * @type {(change: () => void) => void}
 */
function following(change) {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  const isFollowing = scrollTop === followedTo || scrollHeight - scrollTop - clientHeight <= 1;
  change();
  if (isFollowing) scrollToEnd();
}

function scrollToEnd() {
  transcript.scrollTop = transcript.scrollHeight;
  followedTo = transcript.scrollTop;
}

/**
 * The server renders it, to HTML that has no script, link or image.
 * @type {(markdown: string) => Promise<Node[]>}
 */
async function rendered(markdown) {
  const innerHTML = await (await callWithKey("page/markdown", markdown)).text();
  const { content } = Object.assign(document.createElement("template"), { innerHTML });
  for (const block of content.querySelectorAll("pre")) {
    const frame = element("div", "code", element("button", "plain copy", "Copy"));
    block.replaceWith(frame);
    frame.append(block);
  }
  return [...content.childNodes];
}

/** A question's bubble, and its answer's. */
export class Turn {
  answer = "";
  #thought = element("p", "quiet as-written");
  #text = element("div", "text");
  /** What the server could not render. */
  #rest = element("p", "as-written");
  #note = element("p", "quiet note", "Waiting for the model\u2026");
  #bubbles;
  #isRendering = false;
  #renderedLength = 0;

  /** @param {string} question */
  constructor(question) {
    this.#bubbles = [
      element("div", "message user as-written", question),
      element("div", "message assistant", this.#thought, this.#text, this.#rest, this.#note),
    ];
    transcript.append(...this.#bubbles);
    scrollToEnd();
  }

  get isEmpty() {
    return !this.answer && !this.#thought.hasChildNodes();
  }

  /** @param {{content?: string, reasoning_content?: string}} delta */
  add({ content, reasoning_content: thought }) {
    if (!content && !thought) return;
    if (this.isEmpty) this.say("");
    if (thought) following(() => this.#thought.append(thought));
    this.answer += content ?? "";
    if (content && !this.#isRendering) this.#render();
  }

  /** @type {(note: string, mood?: string) => void} */
  say(note, mood = "quiet") {
    following(() => Object.assign(this.#note, { textContent: note, className: `${mood} note` }));
  }

  remove() {
    this.#bubbles.forEach((bubble) => bubble.remove());
  }

  /** @returns {Promise<void>} */
  async #render() {
    this.#isRendering = true;
    for (let shown = ""; shown.length < this.answer.length; ) {
      shown = this.answer;
      const nodes = await rendered(shown).catch(() => null);
      if (nodes) this.#renderedLength = shown.length;
      following(() => {
        if (nodes) update(this.#text, nodes);
        const rest = shown.slice(this.#renderedLength);
        update(this.#rest, rest ? [new Text(rest)] : []);
      });
      await new Promise((resolve) => setTimeout(resolve, LEAST_PAUSE_MS + shown.length / MOST_RENDERED_PER_MS));
    }
    this.#isRendering = false;
  }
}

// The clipboard's newer interface is missing on a page that was opened by plain HTTP at an address.
transcript.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLElement && target.matches(".copy") && target.nextSibling)) return;
  getSelection()?.selectAllChildren(target.nextSibling);
  document.execCommand("copy");
});
