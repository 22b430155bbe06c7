// Entry point: attaches a session to the open annotation, and turns the script off if the editor is not recognized.
import { fetchBackend } from "./backend.js";
import { ImageControls } from "./controls.js";
import { installStyles, renderPopup } from "./dom.js";
import { findMissingInternals, ImageCanvas } from "./editor.js";
import { InputHandler } from "./input.js";
import { Session } from "./session.js";
import { View } from "./view.js";

const UPDATE_INTERVAL_MS = 100;
const NOTICE_DURATION_MS = 8000;
const BACKEND_RETRY_DELAY_MS = 5000;
const INPUT_EVENT_TYPES = ["mousedown", "mousemove", "mouseup", "keydown", "keyup"];

class EditorScript {
  /** {session, input, view} while an editable annotation is open, and otherwise null. */
  attachment = null;
  #abortController = new AbortController();
  #project = null;
  #noticeTimer = null;
  #updateTimer = null;
  #frameRequest = null;

  constructor(version, isInjected) {
    this.version = version;
    /** Whether the server put the script into the page, as opposed to a user script manager. */
    this.isInjected = isInjected;
  }

  start() {
    const listen = (type, listener) => {
      const options = { capture: true, signal: this.#abortController.signal };
      window.addEventListener(type, (event) => this.#runGuarded(() => listener(event)), options);
    };
    for (const type of INPUT_EVENT_TYPES) {
      listen(type, (event) => {
        this.#updateAttachment();
        if (type !== "mousemove") this.attachment?.session.toolbox.synchronize();
        this.attachment?.input.handleEvent(event);
        if (type === "mousemove") this.#scheduleUpdate();
        else this.#update();
      });
    }
    listen("wheel", () => this.#scheduleUpdate());
    listen("click", (event) => {
      this.attachment?.view.handleClick(event);
      this.#update();
    });
    listen("beforeunload", (event) => {
      this.#update();
      if (this.attachment?.session.hasUnsavedWork) event.preventDefault();
    });
    this.#updateTimer = setInterval(() => this.#update(), UPDATE_INTERVAL_MS);
    installStyles();
  }

  stop() {
    this.#abortController.abort();
    clearInterval(this.#updateTimer);
    this.#detach();
  }

  #runGuarded(callback) {
    if (this.#abortController.signal.aborted) return;
    try {
      callback();
    } catch (error) {
      console.error("fourclick:", error);
      this.#showNotice(
        `The editor script is off, because it does not recognize this editor (${error.message}). ` +
          "The stock editor still works. Update fourclick and its script.",
        4 * NOTICE_DURATION_MS,
      );
      this.stop();
    }
  }

  #showNotice(message, duration = NOTICE_DURATION_MS) {
    clearTimeout(this.#noticeTimer);
    renderPopup("fourclick-message", message ? [`fourclick: ${message}`] : null);
    if (message) this.#noticeTimer = setTimeout(() => this.#showNotice(null), duration);
  }

  #scheduleUpdate() {
    cancelAnimationFrame(this.#frameRequest);
    this.#frameRequest = requestAnimationFrame(() => this.#update());
  }

  #update() {
    this.#runGuarded(() => {
      this.#updateAttachment();
      this.attachment?.session.update();
      this.attachment?.view.render();
    });
  }

  /** Return the open project's {id, backend}. `backend` is null until known, and if it is not fourclick. */
  #getProject() {
    const id = location.pathname.match(/\/projects\/(\d+)\/data/)?.[1];
    if (id !== this.#project?.id) {
      const project = { id, backend: null, hasEnabledAutoAnnotation: false };
      const loadBackend = async () => {
        try {
          if (id && project === this.#project) project.backend = await fetchBackend(id);
        } catch {
          setTimeout(loadBackend, BACKEND_RETRY_DELAY_MS);
        }
      };
      this.#project = project;
      loadBackend();
    }
    return this.#project;
  }

  /** Return the annotation that the script should be attached to, or null. */
  #findAnnotation(project) {
    const store = window.Htx;
    if (!project?.backend || !document.querySelector(".konvajs-content")) return null;
    if (!store?.annotationStore) throw new Error("window.Htx.annotationStore is missing");
    const annotation = store.annotationStore.selected;
    // While a task loads, an empty placeholder or the previous task's annotation is selected.
    const isLoading = store.isLoading || window.dataManager?.store?.loadingData;
    if (!annotation || isLoading || store.annotationStore.viewingAll || annotation.isReadOnly()) return null;
    return store.autoAnnotation || !project.hasEnabledAutoAnnotation ? annotation : null;
  }

  #updateAttachment() {
    const project = this.#getProject();
    const annotation = this.#findAnnotation(project);
    if (annotation !== this.attachment?.session.annotation) this.#detach();
    if (!annotation || this.attachment) return;

    const images = annotation.objects.filter((tag) => tag.type === "image");
    const missing = findMissingInternals(window.Htx, annotation, images);
    if (missing.length) throw new Error(`${missing.join(", ")} missing`);
    const canvases = images
      .map((image) => Object.assign(new ImageCanvas(image), { controls: new ImageControls(image) }))
      .filter((canvas) => canvas.controls.isSupported);
    if (!canvases.some((canvas) => canvas.stage && canvas.image.imageIsLoaded)) return;

    // Once per project, so that the annotator can still turn it off.
    if (!project.hasEnabledAutoAnnotation) window.Htx.setAutoAnnotation(true);
    project.hasEnabledAutoAnnotation = true;
    const callbacks = { onChange: () => this.#update(), onNotice: (message) => this.#showNotice(message) };
    const session = new Session(annotation, canvases, project.backend, callbacks);
    const input = new InputHandler(session);
    this.attachment = { session, input, view: new View(session, input) };
  }

  #detach() {
    const { attachment } = this;
    this.attachment = null;
    attachment?.view.dispose();
    attachment?.session.dispose();
  }
}

/** Of several copies of the script, the one that the server injected runs. The first release sets `true` here. */
export function startScript(version) {
  const isInjected = Boolean(document.currentScript);
  const running = window.fourclick;
  if (running?.isInjected || (running?.stop && !isInjected)) return;
  running?.stop?.();
  window.fourclick = new EditorScript(version, isInjected);
  window.fourclick.start();
}
