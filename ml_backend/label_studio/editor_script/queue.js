// The uncommitted interactions of one annotation. Requests are sent one at a time, oldest first, so that each
// correction starts from the result of the previous one.
import { requestPrediction } from "./backend.js";
import { Interaction } from "./interaction.js";
import { commitResult, findRegion, getShapeKey, serializeRegion, showSuggestion } from "./regions.js";
import { loadState, storeState } from "./storage.js";
import { MAX_DISTANCE_RATIO, selectTarget, startsNewObject } from "./targets.js";

// How far from a suggestion a click may move its outline. A plain click farther away is likely on the next object.
const CONTOUR_DISTANCE_RATIOS = { extreme: 0.1, contour: MAX_DISTANCE_RATIO };

export class InteractionQueue {
  #annotation;
  #canvases;
  #route;
  #storageKey;
  #callbacks;
  #shownItems = null;

  /**
   * @param {object} annotation
   * @param {object[]} canvases Each an `ImageCanvas` with its `controls`.
   * @param {{backendId: number, taskId: number}} route
   * @param {string} storageKey
   * @param {{onResponse: function(): void, onNotice: function(string): void}} callbacks
   */
  constructor(annotation, canvases, route, storageKey, callbacks) {
    this.#annotation = annotation;
    this.#canvases = canvases;
    this.#route = route;
    this.#callbacks = callbacks;
    this.#storageKey = storageKey;
    const stored = loadState(storageKey)?.interactions ?? [];
    /** @type {Interaction[]} Oldest first. Only the last one can be unaccepted. */
    this.interactions = stored
      .map((fields) => new Interaction(fields))
      .filter((interaction) => this.#getCanvas(interaction));
  }

  /** The interaction that takes the next prompt, if there is one. */
  get active() {
    return this.interactions.find((interaction) => !interaction.isAccepted);
  }

  get failed() {
    return this.interactions.filter((interaction) => interaction.status === "failed");
  }

  get isBusy() {
    return this.interactions.some(({ isComplete, status }) => isComplete && ["queued", "pending"].includes(status));
  }

  /** Return why `prompt` cannot join the active interaction, or null if it can or there is none. */
  findConflict(canvas, prompt) {
    const active = this.active;
    if (!active) return null;
    if (!active.isOnCanvas(canvas)) return "An object is in progress on another image. Finish it, or press Esc.";
    if (!active.isComplete) {
      return prompt.type === "extreme" ? null : "Finish the four extreme clicks first, or press Esc to cancel them.";
    }
    const ratio = CONTOUR_DISTANCE_RATIOS[prompt.type];
    if (prompt.shape === "box" || (ratio && !active.isNear(prompt.points, ratio))) {
      return "Accept the suggestion (Enter) or reject it (Esc) before you start the next object.";
    }
    return null;
  }

  /** Add a prompt that has no conflict, starting an interaction if necessary. */
  addPrompt(canvas, prompt, className, selectedId) {
    const { name: imageName, itemIndex, size } = canvas;
    if (!this.active) this.interactions.push(new Interaction({ imageName, itemIndex, size, className, selectedId }));
    const active = this.active;
    active.prompts.push(active.isComplete && prompt.type === "extreme" ? { ...prompt, type: "contour" } : prompt);
    active.invalidate();
    if (active.extremeClickCount % 2 === 1) {
      // The backend loads the image at the first click and prefetches crops at the third. Errors recur at the fourth.
      active.abortController = new AbortController();
      requestPrediction(this.#route, active, null, [], active.abortController.signal).catch(() => {});
    }
  }

  /** Remove the newest uncommitted prompt. Return false if there is none. */
  undoPrompt() {
    const interaction = this.interactions.at(-1);
    // Later objects may have been committed since an accepted interaction failed.
    if (!interaction || (interaction.isAccepted && interaction.status === "failed")) return false;
    interaction.prompts.pop();
    interaction.isAccepted = false;
    interaction.invalidate();
    if (!interaction.prompts.length) this.discard(interaction);
    return true;
  }

  acceptActive() {
    if (this.active?.isComplete) this.active.isAccepted = true;
  }

  retryFailed() {
    for (const interaction of this.failed) interaction.invalidate();
  }

  discard(interaction) {
    interaction.abortController?.abort();
    this.interactions = this.interactions.filter((other) => other !== interaction);
  }

  abortRequests() {
    for (const interaction of this.interactions) interaction.abortController?.abort();
  }

  /** Return the polygon that `prompt` would correct as the first prompt of an interaction. */
  selectTarget(canvas, prompt, className, selectedId) {
    if (startsNewObject(prompt) || !canvas.controls.outputsPolygons) return null;
    const polygons = canvas.listPolygons().map((region) => ({
      id: region.cleanId,
      points: canvas.getPolygonPoints(region),
      className: canvas.controls.getRegionClass(region),
    }));
    return selectTarget(polygons, prompt, className, selectedId);
  }

  /** Commit what is accepted and ready, and send the next request. `isEditing` defers both during a manual edit. */
  advance(isEditing) {
    for (const interaction of isEditing ? [] : this.interactions) {
      this.#validateTarget(interaction);
      if (!this.interactions.includes(interaction)) continue;
      if (interaction.isAccepted && interaction.status === "ready") {
        this.discard(interaction);
        commitResult(this.#annotation, this.#getCanvas(interaction).controls, interaction.resultItems);
      } else if (interaction.isComplete && interaction.status === "queued") {
        const isBlocked = this.interactions.some(({ status }) => status === "pending");
        if (!isBlocked && this.#resolveTarget(interaction)) this.#sendRequest(interaction);
      }
    }
    const suggestedItems = this.active?.resultItems ?? null;
    if (suggestedItems !== this.#shownItems) showSuggestion(this.#annotation, suggestedItems);
    this.#shownItems = suggestedItems;
    storeState(this.#storageKey, this.interactions.length ? { interactions: this.interactions } : null);
  }

  #getCanvas(interaction) {
    return this.#canvases.find((canvas) => canvas.name === interaction.imageName);
  }

  /** A response is valid only for the shape that was sent. */
  #validateTarget(interaction) {
    if (!interaction.target) return;
    const region = findRegion(this.#annotation, interaction.target.id);
    if (!region || region.isReadOnly()) {
      this.discard(interaction);
      this.#callbacks.onNotice("The correction was discarded, because its polygon was deleted or locked.");
    } else if (
      ["pending", "ready"].includes(interaction.status) &&
      getShapeKey(region) !== interaction.targetShapeKey
    ) {
      interaction.invalidate();
    }
  }

  /** Return false, and discard the interaction, if it defines neither a new object nor a correction. */
  #resolveTarget(interaction) {
    if (interaction.target !== undefined) return true;
    const { prompts, className, selectedId } = interaction;
    const canvas = this.#getCanvas(interaction);
    const isVisible = interaction.isOnCanvas(canvas);
    interaction.target = isVisible ? this.selectTarget(canvas, prompts[0], className, selectedId) : null;
    if (interaction.target || ["extreme", "positive"].includes(prompts[0].type)) return true;
    this.discard(interaction);
    this.#callbacks.onNotice(
      prompts[0].type === "contour"
        ? "Shift+click must be near the outline of one polygon. Select the polygon first if there are several."
        : "Alt+click and Exclude must touch one polygon. Select the polygon first if there are several.",
    );
    return false;
  }

  async #sendRequest(interaction) {
    const region = interaction.target && findRegion(this.#annotation, interaction.target.id);
    const label = this.#getCanvas(interaction).controls.getStoredClass(interaction.className);
    interaction.abortController = new AbortController();
    interaction.status = "pending";
    interaction.targetShapeKey = region && getShapeKey(region);
    const { signal } = interaction.abortController;
    try {
      const targetItems = region ? serializeRegion(region) : [];
      const items = await requestPrediction(this.#route, interaction, label, targetItems, signal);
      if (signal.aborted) return;
      if (!items?.length) throw new Error("The model found no object for these prompts.");
      const targetId = interaction.target?.id;
      interaction.target = items[0].id === targetId ? { id: targetId, isTentative: false } : null;
      Object.assign(interaction, { status: "ready", resultItems: items });
    } catch (error) {
      if (signal.aborted) return;
      Object.assign(interaction, { status: "failed", resultItems: null, errorMessage: error.message });
    }
    this.#callbacks.onResponse();
  }
}
