// The prompts of one object, from its first click until it is committed or discarded. They are never regions of the
// editor, so they cannot reach its undo history, a draft or an annotation.
import { createId } from "./editor.js";
import { isNearBounds } from "./geometry.js";

/**
 * @typedef {object} Prompt
 * @property {"click" | "stroke" | "box"} shape
 * @property {"extreme" | "contour" | "positive" | "negative"} type
 * @property {number[][]} points In image pixels. A box has its top left and bottom right corner.
 * @property {number} [width] Of a stroke, in image pixels.
 */

export class Interaction {
  /** "queued", "pending", "ready" or "failed". */
  status = "queued";
  /** The latest response's result items. They match `prompts` only while the status is "ready". */
  resultItems = null;
  errorMessage = null;
  /** `getShapeKey` of the target when the latest request was sent. */
  targetShapeKey = null;
  abortController = null;

  constructor({
    id = createId(),
    imageName,
    itemIndex,
    size,
    className,
    selectedId,
    prompts = [],
    target,
    isAccepted,
  }) {
    Object.assign(this, { id, imageName, itemIndex, size, className, selectedId });
    /** @type {Prompt[]} Oldest first. */
    this.prompts = prompts;
    /** The result of `selectTarget`. Undefined until the first request, since an earlier object may be pending. */
    this.target = target;
    /** An accepted interaction takes no more prompts, and is committed as soon as it is "ready". */
    this.isAccepted = Boolean(isAccepted);
  }

  get extremeClickCount() {
    return this.prompts.filter((prompt) => prompt.type === "extreme").length;
  }

  get isComplete() {
    return this.prompts.length > 0 && this.extremeClickCount % 4 === 0;
  }

  isOnCanvas(canvas) {
    return this.imageName === canvas.name && this.itemIndex === canvas.itemIndex;
  }

  /** Whether `points` are within `ratio` times the object's longer side of it. True if its extent is still unknown. */
  isNear(points, ratio) {
    const [width, height] = this.size;
    const resultPoints = (this.resultItems ?? []).flatMap((item) => item.value.points ?? []);
    const boundingPrompts = this.prompts.filter((prompt) => prompt.type === "extreme" || prompt.shape === "box");
    const extent = [
      ...resultPoints.map(([x, y]) => [(x * width) / 100, (y * height) / 100]),
      ...boundingPrompts.flatMap((prompt) => prompt.points),
    ];
    return !extent.length || isNearBounds(extent, points, ratio);
  }

  /** Abort any request and queue a new one. Call it after each change to the request's inputs. */
  invalidate() {
    this.abortController?.abort();
    this.status = "queued";
    this.errorMessage = null;
    if (!this.isComplete) this.resultItems = null;
  }

  toJSON() {
    const { id, imageName, itemIndex, size, className, selectedId, prompts, target, isAccepted } = this;
    return { id, imageName, itemIndex, size, className, selectedId, prompts, target, isAccepted };
  }
}
