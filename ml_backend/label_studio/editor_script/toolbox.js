// The active class and the input mode. The editor's label rows and tools only display them.
import { findLabel } from "./controls.js";

/** Each mode's button. "box" and "manual" are offered only where the labeling config has such a tool. */
export const MODES = {
  extreme: { key: "k", title: "Four clicks" },
  inside: { key: "m", title: "Click inside" },
  include: { key: "a", title: "Include" },
  exclude: { key: "s", title: "Exclude" },
  box: { title: "Box" },
  manual: { key: "p", title: "By hand" },
};

const SEARCH_KEY = "f";

// The editor resets both for each task.
const lastChoice = { className: null, mode: undefined };

export class Toolbox {
  #annotation;
  #canvases;
  #selectedTools = new Map();
  #hiddenLabels;
  #clickMode;

  constructor(annotation, canvases) {
    this.#annotation = annotation;
    this.#canvases = canvases;
    const [{ controls }] = canvases;
    this.#clickMode = controls.getMode(controls.clickTools.at(-1) ?? controls.boxTool);
    const isKnownClass = lastChoice.className && controls.findVisibleLabel(lastChoice.className);
    lastChoice.className = isKnownClass ? lastChoice.className : controls.getDefaultClass();
    this.#hiddenLabels = canvases.flatMap((canvas) => listRedundantLabels(canvas.controls));
    for (const label of this.#hiddenLabels) label.setVisible(false);
    // An unfinished polygon from a draft has selected its own tool.
    const mode = this.listModes().includes(lastChoice.mode) ? lastChoice.mode : this.#clickMode;
    this.setMode(annotation.isDrawing ? "manual" : mode);
  }

  get className() {
    return lastChoice.className;
  }

  /** A key of `MODES`, or null while another of the editor's tools is selected. */
  get mode() {
    return lastChoice.mode;
  }

  get isPromptMode() {
    return this.mode !== null && this.mode !== "manual";
  }

  get isStrokeMode() {
    return this.mode === "include" || this.mode === "exclude";
  }

  listModes() {
    const [{ controls }] = this.#canvases;
    const isAvailable = { box: Boolean(controls.boxTool), manual: controls.outputsPolygons };
    return Object.keys(MODES).filter((mode) => isAvailable[mode] ?? true);
  }

  /** Return the key of a mode or of "search", or null if it has none or a visible label or choice uses it. */
  getKey(command) {
    const key = command === "search" ? SEARCH_KEY : (MODES[command].key ?? null);
    const tags = [...this.#annotation.names.values()].flatMap((tag) => tag.tiedChildren ?? []);
    return tags.some((tag) => tag.visible !== false && tag.hotkey?.toLowerCase() === key) ? null : key;
  }

  setClass(className) {
    lastChoice.className = className;
  }

  setMode(mode) {
    lastChoice.mode = mode;
    if (mode === "extreme" || mode === "inside") this.#clickMode = mode;
    for (const { controls } of this.#canvases) {
      const tool = controls.getTool(mode, this.className);
      if (tool && !tool.selected) controls.toolManager.selectTool(tool, true);
      this.#selectedTools.set(controls, controls.toolManager.findSelectedTool());
    }
  }

  restoreClickMode() {
    this.setMode(this.#clickMode);
  }

  /** Follow a tool change in the editor, and show the class in its label rows. */
  synchronize() {
    for (const { controls } of this.#canvases) {
      const tool = controls.toolManager.findSelectedTool();
      if (tool !== this.#selectedTools.get(controls)) {
        this.#selectedTools.set(controls, tool);
        lastChoice.mode = controls.getMode(tool);
        if (this.mode) this.setMode(this.mode);
      }
      this.#showClass(controls);
    }
  }

  showHiddenLabels() {
    for (const label of this.#hiddenLabels) label.setVisible(true);
  }

  #showClass(controls) {
    const selection = this.#annotation.selectedRegions;
    if (selection.length) {
      const isPolygon = selection.length === 1 && selection[0].type === "polygonregion";
      if (isPolygon) selectOnly(controls.classRows, controls.getRegionClass(selection[0]));
    } else if (!this.#annotation.isDrawing) {
      // The editor adds every selected label to a new region, so polygon labels stay off under other tools.
      const needsPolygonLabel = this.mode === "manual" || (this.isPromptMode && !controls.selector);
      if (controls.selector) selectOnly([controls.selector], this.className);
      selectOnly(controls.polygonLabels, needsPolygonLabel ? this.className : null);
    }
  }
}

function selectOnly(controls, className) {
  const selectedLabel = className === null ? null : findLabel(controls, className);
  for (const label of controls.flatMap((control) => control.tiedChildren)) {
    if (label.selected !== (label === selectedLabel)) label.setSelected(label === selectedLabel);
  }
}

/** Return the labels that only the stock editor needs: the stroke row, and polygon rows that repeat the selector. */
function listRedundantLabels({ selector, polygonLabels, strokeControls }) {
  const repeatsSelector = (control) =>
    selector && control.tiedChildren.every(({ value }) => findLabel([selector], value));
  return [...strokeControls, ...polygonLabels.filter(repeatsSelector)].flatMap((control) => control.tiedChildren);
}
