// Displays the session: the mode buttons, the status line, prompts and targets on the image, errors and the legend.
import { createNode, describeButton, renderChildren, renderPopup } from "./dom.js";
import { findRegion } from "./regions.js";
import { describeSearchButtons, describeSearchProgress, describeSearchStatus, SuggestionLayer } from "./search_view.js";
import { MODES } from "./toolbox.js";

const PROMPT_COLORS = { extreme: "#fff", contour: "#00e5ff", positive: "#ffd600", negative: "#ff1744" };
const MODE_HINTS = {
  extreme: (className) => `New ${className}: 0 of 4. Click its leftmost, topmost, rightmost and lowest point.`,
  inside: (className) => `Click inside a new ${className}, or beside a polygon to extend it.`,
  include: () => "Paint what the polygon should include.",
  exclude: () => "Paint what the polygon should exclude.",
  box: (className) => `Drag a box around a new ${className}.`,
  manual: (className) => `Click each vertex of a new ${className}, then the first one again.`,
};
const LEGEND = [
  ["K, four clicks", "New object from its leftmost, topmost, rightmost and lowest point"],
  ["M, click", "Add a part, or start an object from the inside"],
  ["Alt+click", "Remove a part"],
  ["Shift+click", "Move the outline to this point"],
  ["A or S, paint", "Include or exclude a strip"],
  ["Ctrl+click", "Click on a finished polygon without selecting it"],
  ["F", "Find the objects that are similar to the polygons of the active class"],
  ["Click, + and -", "Remove one similar object, or show more or fewer"],
  ["P", "Draw a polygon by hand"],
  ["1, 2, 3, ...", "Set the class of the selected polygon, or of the object in progress"],
  ["Enter", "Accept the suggestion or all similar objects, or retry a failed request"],
  ["Esc", "Cancel the object in progress, clear the selection, or reject the similar objects"],
  ["Ctrl+Z", "Undo the last click or change"],
  ["?", "Show or hide these keys"],
];

export class View {
  #session;
  #input;
  #panel = createNode(["div", { id: "fourclick-panel" }]);
  #buttons = createNode(["div", { style: "display: contents" }]);
  #status = createNode(["div", { style: "display: contents" }]);
  #suggestionLayer = new SuggestionLayer();
  #overlays;

  constructor(session, input) {
    this.#session = session;
    this.#input = input;
    this.#panel.append(this.#buttons, this.#status);
    this.#overlays = new Map(
      session.canvases.map((canvas) => [canvas, createNode(["svg", { class: "fourclick-overlay" }])]),
    );
  }

  render() {
    const { canvases, queue, search } = this.#session;
    const hoveredSuggestion = this.#input.getHoveredSuggestion();
    const hover = hoveredSuggestion ? null : (this.#input.gesture ?? this.#input.getHoveredPrompt());
    const activity = queue.isBusy ? "Predicting…" : describeSearchProgress(search);
    const target = this.#findTarget(hover);
    const imageElement = canvases[0].stage?.content.closest(".lsf-object");
    if (imageElement && this.#panel.nextSibling !== imageElement) imageElement.before(this.#panel);
    renderChildren(this.#buttons, this.#describeButtons());
    renderChildren(this.#status, [
      activity && ["span", { id: "fourclick-busy" }, activity],
      ["span", { id: "fourclick-status", role: "status" }, this.#describeStatus(target, hover, hoveredSuggestion)],
    ]);
    this.#suggestionLayer.render(search, hoveredSuggestion);
    for (const [canvas, overlay] of this.#overlays) {
      if (!canvas.stage) continue;
      if (overlay.parentNode !== canvas.stage.content) canvas.stage.content.append(overlay);
      renderChildren(overlay, this.#describeOverlay(canvas, target));
    }
    renderPopup("fourclick-error", describeFailures(queue.failed));
    renderPopup("fourclick-legend", this.#input.isLegendVisible ? [describeLegend()] : null);
  }

  dispose() {
    for (const element of [this.#panel, this.#suggestionLayer.element, ...this.#overlays.values()]) element.remove();
    for (const id of ["fourclick-error", "fourclick-legend"]) renderPopup(id, null);
  }

  /** Run the command of one of this view's buttons. */
  handleClick(event) {
    const button = event.target.closest?.("[data-fourclick]");
    if (!button) return;
    const { annotation, queue, search, toolbox } = this.#session;
    const command = button.dataset.fourclick;
    if (command === "legend") this.#input.isLegendVisible = !this.#input.isLegendVisible;
    else if (command === "retry") queue.retryFailed();
    else if (command === "discard") for (const interaction of queue.failed) queue.discard(interaction);
    else if (command === "search") annotation.isDrawing || this.#session.startSearch();
    else if (command === "accept-search") this.#session.acceptSearch();
    else if (command === "cancel-search") search.cancel();
    else if (command === "more" || command === "fewer") search.changeCount(command === "more" ? 1 : -1);
    else toolbox.setMode(command);
    button.blur();
  }

  /** Return {region, isTentative} for the polygon that is being corrected or that the next prompt would correct. */
  #findTarget(hover) {
    const { annotation, queue, selectedId, toolbox } = this.#session;
    const target = queue.active
      ? queue.active.target
      : hover && queue.selectTarget(hover.canvas, hover.prompt, toolbox.className, selectedId);
    const region = target && findRegion(annotation, target.id);
    return region ? { region, isTentative: target.isTentative } : null;
  }

  #describeButtons() {
    const { canSearch, queue, search, toolbox } = this.#session;
    const legendButton = describeButton("legend", "?", null, { "aria-label": "Show keys" });
    const searchKey = toolbox.getKey("search");
    // The search's keys apply to the object in progress first.
    if (search.subject && !queue.active) return [...describeSearchButtons(search, searchKey), legendButton];
    const modeButtons = toolbox.listModes().map((mode) => {
      return describeButton(mode, MODES[mode].title, toolbox.getKey(mode), { "aria-pressed": toolbox.mode === mode });
    });
    return [...modeButtons, canSearch && describeButton("search", "Similar", searchKey), legendButton];
  }

  #describeStatus(target, hover, hoveredSuggestion) {
    const { annotation, queue, search, selectedId, toolbox } = this.#session;
    const { active } = queue;
    const className = (active ?? toolbox).className ?? "object";
    if (active && !active.isComplete) return `New ${className}: ${active.extremeClickCount} of 4. Esc cancels.`;
    if (active) {
      const subject = target ? `Correcting ${describeRegion(target.region)}` : `New ${className}`;
      return `${subject}. Enter ${active.status === "failed" ? "retries" : "accepts"}, Esc rejects.`;
    }
    if (target) {
      const condition = target.isTentative ? ", unless it is on a separate object" : "";
      return `A ${hover.prompt.shape} here corrects ${describeRegion(target.region)}${condition}.`;
    }
    if (selectedId && !hover && !hoveredSuggestion) {
      return `${describeRegion(findRegion(annotation, selectedId))} is selected. Class keys and corrections apply to it.`;
    }
    if (search.subject && toolbox.isPromptMode && !toolbox.isStrokeMode) {
      return describeSearchStatus(search, hoveredSuggestion);
    }
    return MODE_HINTS[toolbox.mode]?.(className) ?? "Choose a tool here to continue with fourclick.";
  }

  #describeOverlay(canvas, target) {
    const { gesture } = this.#input;
    const interactions = this.#session.queue.interactions.filter((interaction) => interaction.isOnCanvas(canvas));
    const prompts = interactions.flatMap((interaction) => interaction.prompts);
    if (gesture?.canvas === canvas && gesture.prompt.shape !== "click") prompts.push(gesture.prompt);
    const shapes = prompts.map((prompt) => describePrompt(canvas, prompt));
    if (!target || !canvas.listPolygons().includes(target.region)) return shapes;
    const points = formatPoints(canvas, canvas.getPolygonPoints(target.region));
    const style = { fill: "none", stroke: "#fff", "stroke-width": 2, "stroke-dasharray": "6 4" };
    return [["polygon", { id: "fourclick-target", points, ...style }], ...shapes];
  }
}

function describeRegion(region) {
  return `${region.labeling?.tag?.value ?? "polygon"} ${region.region_index}`;
}

function formatPoints(canvas, points) {
  return points.flatMap((point) => canvas.toStagePoint(point).map((value) => value.toFixed(1))).join(" ");
}

function describePrompt(canvas, { shape, type, points, width }) {
  const color = PROMPT_COLORS[type];
  if (shape === "click") {
    const [cx, cy] = canvas.toStagePoint(points[0]);
    return ["circle", { cx, cy, r: 4.5, fill: color, stroke: "#000", "stroke-width": 1.5 }];
  }
  if (shape === "box") {
    const [[x1, y1], [x2, y2]] = points;
    const corners = [points[0], [x2, y1], points[1], [x1, y2]];
    return ["polygon", { points: formatPoints(canvas, corners), fill: "none", stroke: color, "stroke-width": 2 }];
  }
  const style = { fill: "none", stroke: color, opacity: 0.6, "stroke-linecap": "round", "stroke-linejoin": "round" };
  const strokeWidth = width / canvas.pixelsPerScreenPixel;
  return ["polyline", { points: formatPoints(canvas, [points[0], ...points]), "stroke-width": strokeWidth, ...style }];
}

function describeFailures(failed) {
  if (!failed.length) return null;
  return [
    `${failed.length === 1 ? "1 object is" : `${failed.length} objects are`} not saved. ${failed.at(-1).errorMessage}`,
    describeButton("retry", "Retry"),
    describeButton("discard", "Discard"),
  ];
}

function describeLegend() {
  return ["table", {}, ...LEGEND.map(([keys, effect]) => ["tr", {}, ["th", {}, keys], ["td", {}, effect]])];
}
