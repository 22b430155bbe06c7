// Mouse and keyboard input. The listeners run in the window's capture phase, before the editor's own.
import { computeBoundaryDistance, computeBounds, computeDistance } from "./geometry.js";

// All in screen pixels.
const CLICK_TOLERANCE = 5; // mouse movement between press and release
const EDGE_TOLERANCE = 4; // a click this close to a polygon's edge is on it
const IMAGE_MARGIN = 12; // a click this far outside the image counts as a click on its border
const MIN_NEIGHBOR_SIZE = 32;
const MARKER_RADIUS = 6;
const STROKE_WIDTH = 16;
const STROKE_STEP = 3;

const COUNT_DIRECTIONS = { "+": 1, "=": 1, "-": -1 }; // "=" is "+" without Shift on many layouts

export class InputHandler {
  /** The prompt gesture in progress: {canvas, prompt, start, draggedPrompt}, or null. */
  gesture = null;
  isLegendVisible = false;
  #session;
  #pointer = null;
  #wasRemoval = false;

  constructor(session) {
    this.#session = session;
  }

  /** Return {canvas, prompt} for a press at the pointer's position, or null if the editor would handle that press. */
  getHoveredPrompt() {
    const canvas = this.#pointer && this.#findCanvas(this.#pointer.target);
    const prompt = canvas && this.#createPrompt(canvas, this.#pointer);
    return prompt ? { canvas, prompt } : null;
  }

  /** Return the search's suggestion that a click at the pointer's position would remove, if there is one. */
  getHoveredSuggestion() {
    const canvas = this.#pointer && this.#findCanvas(this.#pointer.target);
    return canvas && !this.gesture ? this.#findRemovableSuggestion(canvas, this.#pointer) : undefined;
  }

  handleEvent(event) {
    if (event instanceof KeyboardEvent) {
      if (this.#pointer) Object.assign(this.#pointer, getModifiers(event));
      if (event.type === "keydown" && this.#handleKey(event)) {
        event.preventDefault();
        event.stopImmediatePropagation();
      }
      return;
    }
    const { target, clientX, clientY } = event;
    this.#pointer = { target, clientX, clientY, ...getModifiers(event) };
    if (event.type === "mousedown") this.#handlePress(event);
    else if (event.type === "mouseup") this.#handleRelease(event);
    else if (!event.buttons)
      this.#endGesture(); // the button was released outside the window
    else if (this.gesture) this.#extendGesture(event);
  }

  #findCanvas(element) {
    return element instanceof Node && this.#session.canvases.find((canvas) => canvas.stage?.content.contains(element));
  }

  #findRemovableSuggestion(canvas, event) {
    const { annotation, queue, search, toolbox } = this.#session;
    const isBusy = queue.active || toolbox.isStrokeMode || annotation.isLinkingMode || annotation.isDrawing;
    const hasModifier = Object.values(getModifiers(event)).includes(true);
    if (!search.suggestions.length || !toolbox.isPromptMode || isBusy || hasModifier) return undefined;
    const stagePoint = canvas.getStagePoint(event);
    const suggestion = search.findSuggestion(canvas, canvas.toImagePoint(stagePoint));
    if (!suggestion || ["vertex", "edge"].includes(canvas.hitTest(stagePoint))) return undefined;
    // As with a polygon, an extreme click on the outline belongs to a neighboring object.
    const outline = suggestion.shape.points.map((point) =>
      canvas.toStagePoint(point.map((percent, axis) => (percent * canvas.size[axis]) / 100)),
    );
    const isOnOutline = toolbox.mode === "extreme" && computeBoundaryDistance(outline, stagePoint) <= EDGE_TOLERANCE;
    return isOnOutline && computeBounds(outline).longerSide >= MIN_NEIGHBOR_SIZE ? undefined : suggestion;
  }

  #createPrompt(canvas, event) {
    const { annotation, toolbox } = this.#session;
    if (!toolbox.isPromptMode || annotation.isLinkingMode || annotation.isDrawing) return null;
    const stagePoint = canvas.getStagePoint(event);
    const scale = canvas.pixelsPerScreenPixel;
    const point = canvas.clampPoint(canvas.toImagePoint(stagePoint));
    if (computeDistance(canvas.toStagePoint(point), stagePoint) > IMAGE_MARGIN) return null;
    if (toolbox.isStrokeMode) {
      const type = toolbox.mode === "include" ? "positive" : "negative";
      return { shape: "stroke", type, points: [point], width: STROKE_WIDTH * scale };
    }
    if (this.#isEditorPress(canvas, event, stagePoint, point)) return null;
    if (event.altKey) return { shape: "click", type: "negative", points: [point] };
    if (event.shiftKey) return { shape: "click", type: "contour", points: [point] };
    if (toolbox.mode === "box") return { shape: "box", type: "positive", points: [point, point] };
    return { shape: "click", type: toolbox.mode === "extreme" ? "extreme" : "positive", points: [point] };
  }

  /** The editor keeps the presses that edit a selected polygon, and plain presses on a region between objects. */
  #isEditorPress(canvas, event, stagePoint, point) {
    const { annotation, queue, toolbox } = this.#session;
    if (event.ctrlKey || event.metaKey || event.shiftKey) return false;
    const hit = canvas.hitTest(stagePoint);
    if (hit === "vertex") return true; // with Alt, it deletes the vertex
    if (hit === null || event.altKey) return false;
    if (hit === "edge" && canvas.findPolygonByOutline(point, EDGE_TOLERANCE, annotation.selectedRegions)) return true;
    if (hit === "edge" || queue.active) return false;
    // An occluded object's extreme points lie on its neighbor's outline. A small polygon must remain selectable.
    const neighbor = toolbox.mode === "extreme" && canvas.findPolygonByOutline(point, EDGE_TOLERANCE);
    const minSize = MIN_NEIGHBOR_SIZE * canvas.pixelsPerScreenPixel;
    return !(neighbor && computeBounds(canvas.getPolygonPoints(neighbor)).longerSide >= minSize);
  }

  #handlePress(event) {
    const canvas = this.#findCanvas(event.target);
    const isPrimary = canvas && event.button === 0;
    // The second press of a double click must not start an object where the suggestion was.
    const isRepeatedRemoval = isPrimary && this.#wasRemoval && event.detail > 1;
    const suggestion = isPrimary && !isRepeatedRemoval && this.#findRemovableSuggestion(canvas, event);
    this.#wasRemoval = Boolean(suggestion || isRepeatedRemoval);
    if (this.#wasRemoval) {
      this.#session.search.remove(suggestion);
      return event.stopImmediatePropagation();
    }
    const prompt = isPrimary && this.#createPrompt(canvas, event);
    this.#session.isEditorGesture = Boolean(canvas && !prompt);
    if (!prompt) return;
    event.stopImmediatePropagation();
    const start = canvas.getStagePoint(event);
    const active = this.#session.queue.active;
    const isUnderPointer = ({ shape, points }) =>
      shape === "click" && computeDistance(canvas.toStagePoint(points[0]), start) <= MARKER_RADIUS;
    const draggedPrompt = prompt.shape === "click" && active?.isOnCanvas(canvas) && active.prompts.find(isUnderPointer);
    this.gesture = { canvas, prompt, start, draggedPrompt };
  }

  #extendGesture(event) {
    const { canvas, prompt } = this.gesture;
    const point = canvas.clampPoint(canvas.toImagePoint(canvas.getStagePoint(event)));
    if (prompt.shape === "box") prompt.points[1] = point;
    if (prompt.shape !== "stroke") return;
    // Fast movements are interpolated, since target selection tests only the points of a stroke.
    const last = prompt.points.at(-1);
    const stepCount = Math.floor(computeDistance(last, point) / (STROKE_STEP * canvas.pixelsPerScreenPixel));
    for (let step = 1; step <= stepCount; step++) {
      prompt.points.push(last.map((value, axis) => value + ((point[axis] - value) * step) / stepCount));
    }
  }

  #handleRelease(event) {
    if (this.#wasRemoval) return event.stopImmediatePropagation();
    const gesture = this.gesture;
    if (gesture) this.#extendGesture(event);
    // The editor's own listeners have yet to finish its gesture.
    if (!gesture) return void setTimeout(() => this.gesture || this.#endGesture());
    this.#endGesture();
    event.stopImmediatePropagation();
    const { canvas, prompt, start, draggedPrompt } = gesture;
    const end = canvas.getStagePoint(event);
    const isDrag = computeDistance(start, end) > CLICK_TOLERANCE;
    if (prompt.shape === "box") {
      const { left, top, right, bottom } = computeBounds(prompt.points);
      const points = [
        [left, top],
        [right, bottom],
      ];
      if (isDrag && right > left && bottom > top) this.#session.addPrompt(canvas, { ...prompt, points });
    } else if (isDrag && draggedPrompt) {
      draggedPrompt.points = [canvas.clampPoint(canvas.toImagePoint(end))];
      this.#session.queue.active?.invalidate();
    } else if (prompt.shape === "stroke" || !(isDrag || (draggedPrompt && event.detail > 1))) {
      this.#session.addPrompt(canvas, prompt); // but not for Shift+drag, which pans, or a double click's second press
    }
  }

  #endGesture() {
    this.gesture = null;
    this.#session.isEditorGesture = false;
  }

  /** Return whether the key was handled. */
  #handleKey(event) {
    const session = this.#session;
    const isTyping = event.target.closest?.("input:not([type=checkbox]), textarea, select, [contenteditable], dialog");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey || session.store.showingSettings) return false;
    if (event.key === "?" || (event.key === "Escape" && this.isLegendVisible)) {
      this.isLegendVisible = !this.isLegendVisible;
      return true;
    }
    const hasSearch = Boolean(session.search.subject);
    if (hasSearch && Object.hasOwn(COUNT_DIRECTIONS, event.key)) {
      session.search.changeCount(COUNT_DIRECTIONS[event.key]);
      return true;
    }
    if (event.shiftKey || session.annotation.isDrawing) return false;
    // A held key must not act on the object in progress and then on all suggestions of the search.
    if (hasSearch && event.repeat && ["Enter", "Escape"].includes(event.key)) return true;
    if (event.key === "Enter") return session.confirm();
    if (event.key === "Escape") return session.cancel();
    // Like the editor's hotkeys, `keyCode` also works with non-Latin keyboard layouts.
    const letter = event.keyCode >= 65 && event.keyCode <= 90 && String.fromCharCode(event.keyCode).toLowerCase();
    if (session.canSearch && letter === session.toolbox.getKey("search")) {
      if (!event.repeat) session.startSearch(this.#findCanvas(this.#pointer?.target));
      return true;
    }
    const mode = session.toolbox.listModes().find((candidate) => session.toolbox.getKey(candidate) === letter);
    if (mode) session.toolbox.setMode(mode);
    return Boolean(mode);
  }
}

function getModifiers({ altKey, ctrlKey, metaKey, shiftKey }) {
  return { altKey, ctrlKey, metaKey, shiftKey };
}
