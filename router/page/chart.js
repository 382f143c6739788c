import { ago, element } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";

/**
 * @typedef {object} Timeline
 * @property {number} capacity How many values fill the width.
 * @property {number} step The seconds between values.
 * @property {number} age The seconds since the last value came, if that is long ago; otherwise zero.
 */

/**
 * A card with the latest value, over a line that starts at zero and has a gap wherever there was no value.
 * @param {string} title
 * @param {(number | null)[]} values Oldest first.
 * @param {Timeline} timeline
 * @param {(value: number) => string} show
 * @returns {HTMLElement}
 */
export function chart(title, values, { capacity, step, age }, show) {
  const top = Math.max(1, ...values.map((value) => value ?? 0));
  const [svg, line, dots] = ["svg", "path", "path"].map((tag) => document.createElementNS(SVG, tag));
  let [strokes, lonePoints] = ["", ""];
  values.forEach((value, at) => {
    if (value === null) return;
    const point = `${capacity - values.length + at},${1 - value / top}`;
    const [starts, ends] = [at - 1, at + 1].map((beside) => (values[beside] ?? null) === null);
    strokes += `${starts ? "M" : "L"}${point}`;
    if (starts && ends) lonePoints += `M${point}L${point}`;
  });
  svg.setAttribute("viewBox", `0 0 ${capacity - 1} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  line.setAttribute("d", strokes);
  dots.setAttribute("d", lonePoints);
  dots.setAttribute("class", "dots");
  svg.append(line, dots);

  const at = values.findLastIndex((value) => value !== null);
  const [last, lastAge] = [values[at] ?? null, age + step * (values.length - 1 - at)];
  const when = element("span", "quiet", last !== null && lastAge > 0 ? ago(lastAge) : "");
  return element(
    "div",
    "card",
    // A model's name may break after its slash.
    element("h2", "", ...title.split(/(?<=\/)/).flatMap((part) => [part, element("wbr", "")])),
    element("p", "figure", last === null ? "none yet" : show(last), when),
    element("div", "axis", last === null ? "\u00a0" : `scale: 0 to ${show(top)}`),
    svg,
    element("div", "axis", element("span", "", ago(age + step * capacity)), element("span", "", age ? ago(age) : "now")),
  );
}
