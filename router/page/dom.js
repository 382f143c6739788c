// Strings become text nodes here, so nothing from the server or the model is read as markup.

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 * @returns {HTMLElement}
 */
export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
export function byId(id, kind) {
  const node = document.getElementById(id);
  if (!(node instanceof kind)) throw new Error(`the page has no #${id}`);
  return node;
}

/**
 * Makes `parent`'s children like `wanted`, but keeps what is already so. A selection, the focus and a scrolled
 * box then survive.
 * @type {(parent: Element, wanted: Node[]) => void}
 */
export function update(parent, wanted) {
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
  wanted.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Text && node instanceof Text) updateText(old, node.data);
    else if (old instanceof Element && node instanceof Element) {
      for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
        const value = node.getAttribute(name);
        if (value === null) old.removeAttribute(name);
        else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
      }
      update(old, [...node.childNodes]);
    }
  });
}

/**
 * Replaces only the part that differs, since a selection within that is lost.
 * @type {(node: Text, text: string) => void}
 */
function updateText(node, text) {
  const [old, most] = [node.data, Math.min(node.length, text.length)];
  if (old === text) return;
  let [head, tail] = [0, 0];
  while (head < most && old[head] === text[head]) head++;
  while (head + tail < most && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

/** @type {(seconds: number) => string} */
export function ago(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s ago`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min ago` : `${Math.round(seconds / 3600)} h ago`;
}
