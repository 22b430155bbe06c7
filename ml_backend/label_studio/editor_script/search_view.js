// Displays the search for similar objects: its suggestions on the image, its buttons and its status.
import { createNode, describeButton } from "./dom.js";

const DEFAULT_SUGGESTION_COLOR = "#00e5ff";

/** One SVG group in percent coordinates, so that zooming and panning change only its transform. The paths are drawn
 * twice: in the class's color, and then as white dashes, which together are visible on any background. */
export class SuggestionLayer {
  element = createNode([
    "svg",
    { class: "fourclick-overlay" },
    [
      "g",
      { "fill-opacity": 0.3, "fill-rule": "evenodd", "stroke-width": 1.5 },
      ["g", { id: "fourclick-suggestions" }],
      ["use", { href: "#fourclick-suggestions", fill: "none", stroke: "#fff", "stroke-dasharray": "4 3" }],
    ],
  ]);
  #renderedSuggestions = null;

  /** `hoveredSuggestion` is the one that a click would remove, if any. */
  render(search, hoveredSuggestion) {
    const { canvas, suggestions } = search;
    if (!canvas?.stage || !search.isOnCanvas(canvas)) return this.element.remove();
    if (this.element.parentNode !== canvas.stage.content) canvas.stage.content.append(this.element);
    const group = this.element.firstChild;
    const paths = group.firstChild;
    if (suggestions !== this.#renderedSuggestions) {
      this.#renderedSuggestions = suggestions;
      paths.replaceChildren(...suggestions.map(createSuggestionPath));
      const color = canvas.controls.findVisibleLabel(search.subject.className)?.background;
      for (const name of ["fill", "stroke"]) group.setAttribute(name, color ?? DEFAULT_SUGGESTION_COLOR);
    }
    suggestions.forEach((suggestion, index) => {
      paths.children[index].classList.toggle("fourclick-hovered", suggestion === hoveredSuggestion);
    });
    const [width, height] = canvas.size;
    const origin = canvas.toStagePoint([0, 0]);
    const getAxis = (point) => canvas.toStagePoint(point).map((value, axis) => value - origin[axis]);
    const transform = `matrix(${[...getAxis([width / 100, 0]), ...getAxis([0, height / 100]), ...origin]})`;
    if (group.getAttribute("transform") !== transform) group.setAttribute("transform", transform);
  }
}

function createSuggestionPath({ rings }) {
  const d = rings.map((ring) => `M${ring.join(" ")}Z`).join("");
  return createNode(["path", { d, "vector-effect": "non-scaling-stroke" }]);
}

/** The buttons that replace the mode buttons while a search is open. */
export function describeSearchButtons(search, searchKey) {
  if (search.request && !search.suggestions.length) return [describeButton("cancel-search", "Cancel", "Esc")];
  return [
    describeButton("accept-search", `Accept ${search.suggestions.length}`, "Enter"),
    describeButton("more", "More", "+"),
    describeButton("fewer", "Fewer", "-"),
    describeButton("search", "Again", searchKey),
    describeButton("cancel-search", search.request ? "Cancel" : "Reject", "Esc"),
  ];
}

export function describeSearchProgress({ request }) {
  return request && `Finding similar… ${Math.floor(100 * request.progress)}%`;
}

export function describeSearchStatus(search, hoveredSuggestion) {
  const { suggestions, subject } = search;
  const className = subject.className ?? "object";
  if (!search.isOnCanvas(search.canvas)) return `The search for ${className} is on another image.`;
  if (hoveredSuggestion) return `A click removes this ${className}. Ctrl+click starts an object here.`;
  if (suggestions.length) {
    return `${suggestions.length} similar to ${className}. Click the wrong ones, and outline any that are missing.`;
  }
  if (search.request) return "You can go on annotating.";
  return `No suggestion for ${className}. ${search.hasMore ? "+ shows less likely objects." : "Esc ends the search."}`;
}
