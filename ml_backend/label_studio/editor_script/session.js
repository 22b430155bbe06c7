// The script's state for one open annotation, and the commands that change it.
import { findLabel } from "./controls.js";
import { isAlive, overrideMethod, runTransaction } from "./editor.js";
import { loadLatePrediction } from "./late_prediction.js";
import { InteractionQueue } from "./queue.js";
import { deleteLeftoverPrompts, findRegion, relabelPolygons, showSuggestion } from "./regions.js";
import { SimilarSearch } from "./search.js";
import { Toolbox } from "./toolbox.js";

const OUTLINE_TOLERANCE = 8; // screen pixels
const MAX_DRAFT_RETRIES = 3;

export class Session {
  /** Whether a mouse button is down in a gesture that the editor handles. */
  isEditorGesture = false;
  #abortController = new AbortController();
  #callbacks;
  #isSubmitDeferred = false;
  #failedDraftSaveCount = 0;
  #lastPromptCanvas = null;

  /**
   * @param {object} annotation
   * @param {object[]} canvases Each an `ImageCanvas` with its `controls`.
   * @param {{id: number, title: string}} backend
   * @param {{onChange: function(): void, onNotice: function(?string): void}} callbacks
   */
  constructor(annotation, canvases, backend, callbacks) {
    this.annotation = annotation;
    this.store = annotation.store;
    this.canvases = canvases;
    this.#callbacks = callbacks;
    const route = { backendId: backend.id, taskId: this.store.task.id };
    const queueCallbacks = { onResponse: callbacks.onChange, onNotice: callbacks.onNotice };
    const storageKey = `fourclick:${this.store.user?.id}:${route.taskId}:${annotation.pk ?? "new"}`;
    this.queue = new InteractionQueue(annotation, canvases, route, storageKey, queueCallbacks);
    this.search = new SimilarSearch(annotation, canvases, route, `${storageKey}:search`, queueCallbacks);
    this.toolbox = new Toolbox(annotation, canvases);
    const restored = this.queue.active ?? this.search.subject;
    if (restored) this.toolbox.setClass(restored.className);
    if (annotation.draftId || !annotation.exists) deleteLeftoverPrompts(annotation);
    this.#overrideAnnotationMethods();
    for (const canvas of canvases) this.#overrideCanvasMethods(canvas);
    const hasPendingInput = () => this.isEditorGesture || this.queue.interactions.length > 0;
    loadLatePrediction(annotation, backend.title, this.#abortController.signal, hasPendingInput).then((isLoaded) => {
      if (isLoaded) callbacks.onNotice("This task's pre-annotation has arrived. Check it before you submit.");
    });
  }

  /** Whether the labeling config stores polygons, which a search needs as its examples. */
  get canSearch() {
    return this.canvases.some((canvas) => canvas.controls.outputsPolygons);
  }

  /** The id of the selected region if that is a single polygon, and otherwise null. */
  get selectedId() {
    const [region, ...others] = this.annotation.selectedRegions;
    return region?.type === "polygonregion" && !others.length ? region.cleanId : null;
  }

  /** Whether closing the tab would lose an object or an edit. */
  get hasUnsavedWork() {
    const isDraftStale = this.annotation.isDraftSaving || this.#failedDraftSaveCount > 0;
    return isDraftStale || this.queue.interactions.some((interaction) => interaction.isComplete);
  }

  update() {
    const { annotation, queue, store } = this;
    const isEditing = this.isEditorGesture || annotation.isDrawing;
    if (store.autoAcceptSuggestions) queue.acceptActive();
    queue.advance(isEditing);
    const isCommitPending = queue.interactions.some(({ isAccepted, status }) => isAccepted && status !== "failed");
    if (!isEditing && !isCommitPending) this.search.advance();
    this.toolbox.synchronize();
    if (store.awaitingSuggestions !== queue.isBusy) store.setFlags({ awaitingSuggestions: queue.isBusy });
    // The editor would save up to 5 s later. Two concurrent saves of a new draft would create two drafts.
    if (!this.isEditorGesture && !annotation.isDraftSaving) annotation.autosave?.flush();
    if (this.#isSubmitDeferred && !annotation.isDraftSaving) {
      this.#isSubmitDeferred = false;
      if (annotation.exists) store.updateAnnotation();
      else store.submitAnnotation();
    }
  }

  dispose() {
    this.#abortController.abort();
    this.queue.abortRequests();
    this.search.abortRequest();
    if (!isAlive(this.annotation)) return;
    this.toolbox.showHiddenLabels();
    showSuggestion(this.annotation, null);
    this.store.setFlags({ awaitingSuggestions: false });
  }

  addPrompt(canvas, prompt) {
    const { queue, toolbox, selectedId } = this;
    const conflict = queue.findConflict(canvas, prompt) ?? this.#findSearchConflict(canvas, prompt);
    this.#callbacks.onNotice(conflict);
    if (conflict) return;
    if (!queue.active) {
      if (prompt.type === "extreme" && canvas.findPolygonByOutline(prompt.points[0], OUTLINE_TOLERANCE)) {
        this.#callbacks.onNotice("This click starts a new object. To move that outline, press Esc and Shift+click.");
      }
      // Class keys apply to the selection, which must therefore not outlast a prompt for another object.
      const target = queue.selectTarget(canvas, prompt, toolbox.className, selectedId);
      if (target?.id !== selectedId) this.annotation.unselectAreas();
    }
    queue.addPrompt(canvas, prompt, toolbox.className, selectedId);
    this.#lastPromptCanvas = canvas;
    if (toolbox.isStrokeMode) toolbox.restoreClickMode();
  }

  /** Accept the suggestion and retry failed requests, or else accept the search. Return false if there is neither. */
  confirm() {
    const { active, failed } = this.queue;
    if (active?.status !== "failed") this.queue.acceptActive();
    this.queue.retryFailed();
    this.#callbacks.onNotice(null);
    if (active?.isComplete || failed.length) return true;
    if (!this.search.subject) return false;
    this.acceptSearch();
    return true;
  }

  /** Accept the object in progress, and search for the class that the label rows show. */
  startSearch(hoveredCanvas) {
    const { annotation, queue, search, toolbox } = this;
    const canvas = [hoveredCanvas, search.canvas, this.#lastPromptCanvas, ...this.canvases].find(
      (candidate) => candidate?.controls?.outputsPolygons,
    );
    const selectedClass = this.selectedId && canvas.controls.getRegionClass(annotation.selectedRegions[0]);
    const className = selectedClass ?? toolbox.className;
    const subject = { imageName: canvas.name, itemIndex: canvas.itemIndex, size: canvas.size, className };
    let blocker = null;
    if (queue.failed.length || queue.active?.isComplete === false) blocker = describeQueueBlocker(queue);
    else if (search.conflictsWith(subject)) blocker = describeSearchBlocker(search);
    this.#callbacks.onNotice(blocker && `Not searched: ${blocker}`);
    if (blocker) return;
    queue.acceptActive();
    annotation.unselectAreas();
    toolbox.setClass(className);
    search.start(subject);
  }

  /** Add the search's suggestions to the annotation, unless one could duplicate an uncommitted object. */
  acceptSearch() {
    const { annotation, queue, search } = this;
    if (annotation.isDrawing || (search.request && !search.suggestions.length)) return;
    const blocker = search.isOnCanvas(search.canvas) ? describeQueueBlocker(queue) : "they are on another image.";
    this.#callbacks.onNotice(blocker && `The similar objects are not accepted yet: ${blocker}`);
    if (!blocker) search.accept();
  }

  /** Leave a stroke mode, or else discard the newest uncommitted object, or else, without a selection, the search.
   * Return false if there is nothing to do. */
  cancel() {
    const interaction = this.queue.interactions.at(-1);
    this.#callbacks.onNotice(null);
    if (this.toolbox.isStrokeMode) this.toolbox.restoreClickMode();
    else if (interaction) this.queue.discard(interaction);
    else if (this.search.subject && !this.annotation.selectedRegions.length) this.search.cancel();
    else return false;
    return true;
  }

  /** A correction that is aimed at a suggestion of the search must not change a neighboring polygon instead. */
  #findSearchConflict(canvas, { type, points }) {
    const isCorrection = !this.queue.active && !this.selectedId && ["negative", "contour"].includes(type);
    return isCorrection && this.search.findSuggestion(canvas, points[0])
      ? "Accept the similar objects (Enter) before you correct one of them."
      : null;
  }

  /** Make `className` the active class, and the class of the selected polygons or else of the object in progress. */
  #chooseClass(controls, className) {
    const { annotation, queue, toolbox } = this;
    let polygons = annotation.selectedRegions.filter((region) => region.type === "polygonregion");
    const active = queue.active;
    if (active && (!polygons.length || polygons.some((region) => region.cleanId === active.target?.id))) {
      active.className = className;
      active.invalidate();
      const isCorrection = active.target && !active.target.isTentative;
      if (isCorrection && !polygons.length) polygons = [findRegion(annotation, active.target.id)];
    }
    polygons = polygons.filter((region) => region && !region.isReadOnly());
    const isStored = !polygons.length || relabelPolygons(annotation, controls, polygons, className);
    this.#callbacks.onNotice(isStored ? null : `The labeling config has no polygon label "${className}".`);
    toolbox.setClass(className);
    if (toolbox.mode === "manual") toolbox.setMode("manual"); // each PolygonLabels tag has its own tool
  }

  #override(node, name, handler) {
    overrideMethod(node, name, this.#abortController.signal, (...args) => {
      const returned = handler(...args);
      queueMicrotask(this.#callbacks.onChange); // after the store action that made this call
      return returned;
    });
  }

  #overrideAnnotationMethods() {
    const { annotation, queue, search } = this;
    this.#override(annotation, "acceptAllSuggestions", () => queue.acceptActive());
    this.#override(annotation, "rejectAllSuggestions", () => queue.active && queue.discard(queue.active));
    this.#override(annotation, "undo", (undo) => queue.undoPrompt() || search.undo() || undo());
    this.#override(annotation, "onDraftSaved", (onDraftSaved, response) => {
      // The editor also calls this after a failed save, and would not try again before the next change.
      this.#failedDraftSaveCount = response?.error ? this.#failedDraftSaveCount + 1 : 0;
      if (response?.error && this.#failedDraftSaveCount <= MAX_DRAFT_RETRIES) annotation.autosave();
      onDraftSaved(response);
    });
    // Submit and Update call `validate` first.
    this.#override(annotation, "validate", (validate) => {
      const blocker = describeQueueBlocker(queue) ?? describeSearchBlocker(search);
      if (blocker) this.#callbacks.onNotice(`Not submitted: ${blocker}`);
      if (blocker || !validate()) {
        runTransaction(annotation, () => {
          annotation.submissionStarted = 0; // the editor saves no draft while this is set
        });
        return false;
      }
      // A draft that is created after the annotation would later be opened in its place.
      this.#isSubmitDeferred = annotation.isDraftSaving;
      if (!this.#isSubmitDeferred) deleteLeftoverPrompts(annotation);
      return !this.#isSubmitDeferred;
    });
  }

  #overrideCanvasMethods({ image, controls }) {
    const { annotation, toolbox } = this;
    const { signal } = this.#abortController;
    const listLabels = (tags) => [...new Set(tags)].flatMap((control) => control.tiedChildren);
    // The smart tools must not create regions.
    overrideMethod(image, "event", signal, (dispatch, ...args) => toolbox.isPromptMode || dispatch(...args));
    // The editor would add the selector's class to a manually drawn polygon as a second label.
    overrideMethod(image, "activeStates", signal, (getActiveStates) => {
      const hasOwnLabel = toolbox.mode === "manual" && controls.polygonLabels.length > 0;
      return getActiveStates().filter((control) => !(hasOwnLabel && control === controls.selector));
    });

    const toggles = new Map();
    for (const label of listLabels([...controls.classRows, ...controls.polygonLabels])) {
      toggles.set(label, label.toggleSelected);
      this.#override(label, "toggleSelected", (toggle) => {
        if (annotation.selectedRegions.some((region) => region.type !== "polygonregion")) return toggle();
        if (annotation.isDrawing) {
          const drawnLabel = toolbox.mode === "manual" && findLabel(controls.polygonLabels, label.value);
          if (!(drawnLabel || label).selected) toggles.get(drawnLabel || label)();
          return toolbox.setClass(label.value);
        }
        this.#chooseClass(controls, label.value);
        if (toolbox.mode === null && !controls.selector) toolbox.restoreClickMode();
      });
    }
    for (const label of listLabels(controls.toolLabels)) {
      this.#override(label, "toggleSelected", (toggle) => {
        const hasSelection = annotation.selectedRegions.length > 0;
        toggle();
        if (!hasSelection && label.selected) this.#chooseClass(controls, label.value);
      });
    }
    for (const label of listLabels(controls.strokeControls)) {
      this.#override(label, "toggleSelected", () => toolbox.setMode(label.value.toLowerCase()));
    }
  }
}

function describeQueueBlocker({ active, failed, interactions }) {
  if (failed.length) return "an object is not saved. Retry it (Enter) or discard it (Esc).";
  if (active?.isComplete) return "accept the suggestion (Enter) or reject it (Esc) first.";
  if (active) return "finish the four extreme clicks, or press Esc to cancel them.";
  return interactions.length ? "a polygon is still being predicted. Try again when it appears." : null;
}

function describeSearchBlocker({ isUnresolved, subject, suggestions }) {
  if (!isUnresolved) return null;
  if (!suggestions.length) return "a search is running. Wait for it, or press Esc to cancel it.";
  return `accept the objects similar to ${subject.className ?? "your examples"} (Enter) or reject them (Esc) first.`;
}
