// The search for objects that resemble the polygons of one class. Its suggestions are never regions of the editor until
// they are accepted, so they cannot reach a draft or an annotation. All points here are in percent of the image.
import { cancelSearch, requestSearch } from "./backend.js";
import { isSameClass } from "./controls.js";
import { createId, getPercentPoints } from "./editor.js";
import { computeIntersectionArea, containsPoint, createShape } from "./geometry.js";
import { commitResult } from "./regions.js";
import { loadState, storeState } from "./storage.js";

/** "More" and "fewer" change the number of suggestions by this fraction, and by at least 1. */
const COUNT_STEP_RATIO = 0.15;
const MAX_OVERLAP_RATIO = 0.5;
const MAX_REJECTIONS = 200;

/**
 * @typedef {object} Subject What a search looks for, and where.
 * @property {string} imageName
 * @property {?number} itemIndex
 * @property {number[]} size
 * @property {?string} className
 */

export class SimilarSearch {
  /** @type {?Subject} Null while no search is open. */
  subject = null;
  /** {id, progress, abortController} until the backend has responded. `abortController` is set when it is sent. */
  request = null;
  /** The candidates that are displayed, which are exactly those that `accept` adds. Replaced on each change. */
  suggestions = [];
  #annotation;
  #canvases;
  #route;
  #storageKey;
  #callbacks;
  /** {items, rings, shape, isRemoved, isDuplicate} for each object of the latest response, best first, or null. */
  #candidates = null;
  /** Candidates from this index on are hidden. */
  #cutoff = 0;
  /** {subject, points} for each removed suggestion. They outlast the search, as examples for the next one. */
  #rejections = [];
  /** {historyIndex, candidate, rejection} for the search itself, and then for each removal. */
  #undoStack = [];
  #checkedSnapshot = null;

  /** The parameters are those of `InteractionQueue`. */
  constructor(annotation, canvases, route, storageKey, callbacks) {
    this.#annotation = annotation;
    this.#canvases = canvases;
    this.#route = route;
    this.#storageKey = storageKey;
    this.#callbacks = callbacks;
    const stored = loadState(storageKey);
    if (stored && canvases.some((canvas) => canvas.name === stored.subject.imageName)) {
      this.#rejections = stored.rejections;
      this.start(stored.subject);
    }
  }

  /** Whether the annotator has yet to accept or reject something. */
  get isUnresolved() {
    return Boolean(this.request) || this.suggestions.length > 0;
  }

  get hasMore() {
    return this.#listAvailable().length > this.suggestions.length;
  }

  get canvas() {
    return this.#canvases.find((canvas) => canvas.name === this.subject?.imageName);
  }

  isOnCanvas(canvas) {
    return canvas === this.canvas && this.subject.itemIndex === canvas.itemIndex;
  }

  /** Whether `subject` would replace unresolved suggestions of another class or image. */
  conflictsWith(subject) {
    return this.suggestions.length > 0 && !isSameSubject(subject, this.subject);
  }

  /** Queue a request. The suggestions of the same subject stay until its response replaces them. */
  start(subject) {
    if (!isSameSubject(subject, this.subject)) this.close();
    this.abortRequest();
    this.subject = subject;
    this.request = { id: createId(), progress: 0, abortController: null };
    if (!this.#candidates) this.#resetUndoStack();
    this.#publish();
  }

  /** Return the suggestion that contains `point`, which is in image pixels. Of several, the smallest. */
  findSuggestion(canvas, point) {
    if (!this.isOnCanvas(canvas)) return undefined;
    const percentPoint = point.map((value, axis) => (100 * value) / canvas.size[axis]);
    return this.suggestions
      .filter(({ rings }) => rings.some((ring) => containsPoint(ring, percentPoint)))
      .sort((first, second) => first.shape.area - second.shape.area)[0];
  }

  remove(candidate) {
    if (!this.suggestions.includes(candidate)) return;
    const rejection = { subject: this.subject, points: candidate.shape.points };
    candidate.isRemoved = true;
    this.#rejections = [...this.#rejections, rejection].slice(-MAX_REJECTIONS);
    this.#undoStack.push({ historyIndex: this.#annotation.history.undoIdx, candidate, rejection });
    this.#applyRejections();
  }

  /** Show more suggestions if `direction` is 1, and fewer if it is -1. */
  changeCount(direction) {
    const step = Math.max(1, Math.round(COUNT_STEP_RATIO * this.suggestions.length));
    const available = this.#listAvailable();
    const last = available.slice(0, Math.max(0, this.suggestions.length + direction * step)).at(-1);
    this.#cutoff = last ? this.#candidates.indexOf(last) + 1 : 0;
    this.#publish();
  }

  /** Add all suggestions as one undo step, and close the search. */
  accept() {
    this.#updateDuplicates();
    const { canvas, suggestions } = this;
    this.close();
    const items = suggestions.flatMap((suggestion) => suggestion.items);
    if (items.length) commitResult(this.#annotation, canvas.controls, items);
  }

  /** Cancel the request if earlier suggestions remain, and otherwise close the search. */
  cancel() {
    if (!this.request || !this.#candidates) return this.close();
    this.abortRequest();
    this.#publish();
  }

  close() {
    this.abortRequest();
    this.subject = null;
    this.#candidates = null;
    this.#undoStack = [];
    this.#publish();
  }

  /** Take back the newest removal, or else the search. Return false if the editor's newest change is more recent. */
  undo() {
    const step = this.#undoStack.at(-1);
    if (!step || step.historyIndex < this.#annotation.history.undoIdx) return false;
    if (step.candidate) {
      this.#undoStack.pop();
      step.candidate.isRemoved = false;
      this.#rejections = this.#rejections.filter((rejection) => rejection !== step.rejection);
      this.#applyRejections();
    } else this.close();
    return true;
  }

  abortRequest() {
    const { request } = this;
    this.request = null;
    if (!request?.abortController) return;
    request.abortController.abort();
    cancelSearch(this.#route, request.id);
  }

  /** Follow changes to the polygons, and send a queued request. Call it only while no polygon is about to change. */
  advance() {
    if (this.subject) this.#updateDuplicates();
    if (this.request && !this.request.abortController) this.#sendRequest(this.request);
  }

  #listAvailable(cutoff = Infinity) {
    return (this.#candidates ?? []).slice(0, cutoff).filter(({ isRemoved, isDuplicate }) => !isRemoved && !isDuplicate);
  }

  #publish() {
    this.suggestions = this.#listAvailable(this.#cutoff);
    storeState(this.#storageKey, this.isUnresolved ? { subject: this.subject, rejections: this.#rejections } : null);
  }

  /** A response is valid only for the rejections that were sent. */
  #applyRejections() {
    if (this.request) this.start(this.subject);
    else this.#publish();
  }

  #resetUndoStack() {
    this.#undoStack = [{ historyIndex: this.#annotation.history.undoIdx }];
  }

  /** Return {role, points} for each closed polygon on the subject's image, including hidden and locked ones. */
  #listPolygons() {
    const { controls } = this.canvas;
    const regions = this.canvas.listAllPolygons(this.subject.itemIndex);
    const classNames = new Map(regions.map((region) => [region.cleanId, controls.getRegionClass(region)]));
    return regions.map((region) => {
      const className = classNames.get(region.cleanId);
      const isExample = !controls.classControls.length || isSameClass(className, this.subject.className);
      const isLinkedPart = classNames.get(region.parentID?.split("#")[0]) === className;
      const classRole = isExample ? "example" : className ? "negative" : "existing";
      return { role: isLinkedPart ? "existing" : classRole, points: getPercentPoints(region) };
    });
  }

  /** Hide the candidates that a polygon covers, and close the search if it has no example. */
  #updateDuplicates() {
    const snapshot = this.#annotation.trackedState.toJSON(); // the same object until a region changes
    if (snapshot === this.#checkedSnapshot && (!this.request || this.request.abortController)) return;
    this.#checkedSnapshot = snapshot;
    const polygons = this.#listPolygons().map(({ role, points }) => ({ role, ...createShape(points) }));
    if (!polygons.some(({ role }) => role === "example")) {
      const className = this.subject.className ?? "object";
      this.#callbacks.onNotice(
        this.#candidates
          ? `The similar objects were discarded, because no ${className} is left as their example.`
          : `Outline one ${className} first, as an example to search for.`,
      );
      return this.close();
    }
    for (const candidate of this.#candidates ?? []) {
      candidate.isDuplicate = polygons.some((polygon) => isDuplicateShape(candidate.shape, polygon));
    }
    this.#publish();
  }

  async #sendRequest(request) {
    const { subject } = this;
    request.abortController = new AbortController();
    const { signal } = request.abortController;
    if (!this.#candidates) this.#resetUndoStack(); // the example may have been committed since `start`
    try {
      const rejected = this.#rejections
        .filter((rejection) => isSameSubject(rejection.subject, subject))
        .map(({ points }) => ({ role: "rejected", points }));
      const label = this.canvas.controls.getStoredClass(subject.className);
      const search = { ...subject, id: request.id, label, shapes: [...this.#listPolygons(), ...rejected] };
      const { result, threshold } = await requestSearch(this.#route, search, signal, (progress) => {
        request.progress = progress;
      });
      if (signal.aborted) return;
      this.request = null;
      this.#candidates = parseCandidates(result);
      this.#cutoff = this.#candidates.filter(({ items }) => items[0].score >= threshold).length;
      this.#checkedSnapshot = null;
      this.#resetUndoStack();
      this.#updateDuplicates();
      if (this.subject && !this.#listAvailable().length) {
        this.#callbacks.onNotice(`No further object is similar to ${subject.className ?? "your examples"}.`);
        this.close();
      }
    } catch (error) {
      if (signal.aborted) return;
      this.#callbacks.onNotice(`The search for similar objects failed. ${error.message}`);
      this.cancel();
    }
    this.#callbacks.onResponse();
  }
}

function isSameSubject(first, second) {
  return (
    first.imageName === second?.imageName &&
    first.itemIndex === second.itemIndex &&
    isSameClass(first.className, second.className)
  );
}

/** Group result items by object. An object has several rings if its parts are linked by `parentID`. */
function parseCandidates(resultItems) {
  const itemsByObject = new Map();
  for (const item of resultItems) {
    const objectId = item.parentID ?? item.id;
    itemsByObject.set(objectId, [...(itemsByObject.get(objectId) ?? []), item]);
  }
  return [...itemsByObject.values()].map((items) => {
    const rings = [...new Map(items.map((item) => [item.id, item.value.points])).values()];
    return { items, rings, shape: createShape(rings[0]), isRemoved: false, isDuplicate: false };
  });
}

/** An object may lie inside a much larger one of another class, but not inside or around one of its own. */
function isDuplicateShape(shape, polygon) {
  const referenceArea = (polygon.role === "example" ? Math.min : Math.max)(shape.area, polygon.area);
  return computeIntersectionArea(shape, polygon) > MAX_OVERLAP_RATIO * referenceArea;
}
