import { element } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";

/**
 * A card with the latest value, over a line that starts at zero and ends now.
 * @param {string} title
 * @param {(number | null)[]} values Oldest first.
 * @param {number} capacity How many values fill the width.
 * @param {(value: number) => string} show
 * @returns {HTMLElement}
 */
export function chart(title, values, capacity, show) {
  const known = values.flatMap((value, at) => (value === null ? [] : [{ x: capacity - values.length + at, value }]));
  const top = Math.max(1, ...known.map(({ value }) => value));
  const points = known.map(({ x, value }) => `${x},${1 - value / top}`);
  const [svg, line] = [document.createElementNS(SVG, "svg"), document.createElementNS(SVG, "polyline")];
  svg.setAttribute("viewBox", `0 0 ${capacity - 1} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  // The last one twice, so that a lone point is drawn.
  line.setAttribute("points", [...points, ...points.slice(-1)].join(" "));
  svg.append(line);
  const last = known.at(-1);
  return element(
    "div",
    "card",
    element("h2", "", title),
    element("p", "figure", last ? show(last.value) : "none yet"),
    element("div", "axis", last ? show(top) : "\u00a0"),
    svg,
    element("div", "axis", element("span", "", "5 minutes ago"), element("span", "", "now")),
  );
}
