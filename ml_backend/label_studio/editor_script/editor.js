// Access to the editor's mobx-state-tree store, `window.Htx`, which is not a public API.
import { computeBoundaryDistance, computeDistance } from "./geometry.js";

const REQUIRED_MEMBERS = {
  store: "setAutoAnnotation setFlags submitAnnotation updateAnnotation autoAcceptSuggestions isLoading",
  annotation:
    "traverseTree deserializeResults setSuggestions acceptAllSuggestions rejectAllSuggestions validate undo " +
    "onDraftSaved isDraftSaving submissionStarted unselectAreas selectedRegions regions suggestions history toNames " +
    "trackedState reinitHistory",
  image:
    "event activeStates getToolsManager stageRef naturalWidth currentImage " +
    "canvasToInternalX canvasToInternalY internalToCanvasX internalToCanvasY",
};

/** Return the names of the internals that the script uses and that this editor lacks. */
export function findMissingInternals(store, annotation, images) {
  const nodes = [["store", store], ["annotation", annotation], ...images.map((image) => ["image", image])];
  return nodes.flatMap(([kind, node]) =>
    REQUIRED_MEMBERS[kind]
      .split(" ")
      .filter((name) => node[name] === undefined)
      .map((name) => `${kind}.${name}`),
  );
}

export function isAlive(node) {
  return node.$treenode.isAlive;
}

/** Run `callback` inside one store action. It may then modify the annotation, and all changes form one undo step. */
export function runTransaction(annotation, callback) {
  annotation.traverseTree(() => {
    callback();
    return "stop";
  });
}

/** Replace the method `name` by `handler(original, ...arguments)` until `signal` is aborted. */
export function overrideMethod(node, name, signal, handler) {
  const original = node[name];
  const define = (value) => Object.defineProperty(node, name, { value, configurable: true });
  define((...args) => (signal.aborted ? original(...args) : handler(original, ...args)));
  signal.addEventListener("abort", () => define(original));
}

/** Read the vertices from the region's cached snapshot, which is much faster than reading each observable point. */
export function getPercentPoints(region) {
  return region.toJSON().points.map(({ x, y }) => [x, y]);
}

export function createId() {
  return Math.random().toString(36).slice(2, 12);
}

/** One Image tag. Points are in pixels of the image file unless named otherwise. */
export class ImageCanvas {
  constructor(image) {
    this.image = image;
    this.name = image.name;
  }

  get stage() {
    return this.image.stageRef;
  }

  get size() {
    return [this.image.naturalWidth, this.image.naturalHeight];
  }

  get itemIndex() {
    return this.image.multiImage ? this.image.currentImage : null;
  }

  get pixelsPerScreenPixel() {
    return computeDistance(this.toImagePoint([0, 0]), this.toImagePoint([1, 0]));
  }

  /** Return the position of a mouse event in screen pixels relative to the stage. */
  getStagePoint(event) {
    const { left, top } = this.stage.content.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  toImagePoint([x, y]) {
    const point = this.stage.getAbsoluteTransform().copy().invert().point({ x, y });
    const [width, height] = this.size;
    return [
      (this.image.canvasToInternalX(point.x) * width) / 100,
      (this.image.canvasToInternalY(point.y) * height) / 100,
    ];
  }

  toStagePoint([x, y]) {
    const [width, height] = this.size;
    const point = this.stage.getAbsoluteTransform().point({
      x: this.image.internalToCanvasX((100 * x) / width),
      y: this.image.internalToCanvasY((100 * y) / height),
    });
    return [point.x, point.y];
  }

  clampPoint(point) {
    return point.map((value, axis) => Math.min(this.size[axis], Math.max(0, value)));
  }

  /** Return what the editor has at a stage position: "vertex" or "edge" of a selected polygon, "region" or null. */
  hitTest([x, y]) {
    const shape = this.stage.getIntersection({ x, y });
    if (!shape) return null;
    if (shape.findAncestor(".anchors") || shape.findAncestor("Transformer")) return "vertex";
    return shape.findAncestor(".borders") ? "edge" : "region";
  }

  getPolygonPoints(region) {
    const [width, height] = this.size;
    return getPercentPoints(region).map(([x, y]) => [(x * width) / 100, (y * height) / 100]);
  }

  /** Return a polygon whose outline is within `tolerance` screen pixels of `point`, if there is one. */
  findPolygonByOutline(point, tolerance, polygons = this.listPolygons()) {
    const maxDistance = tolerance * this.pixelsPerScreenPixel;
    return polygons.find((region) => computeBoundaryDistance(this.getPolygonPoints(region), point) <= maxDistance);
  }

  /** Return the visible, editable and closed polygon regions. */
  listPolygons() {
    return this.listAllPolygons(this.itemIndex).filter((region) => !region.hidden && !region.isReadOnly());
  }

  /** Return the closed polygon regions of the image `itemIndex`. */
  listAllPolygons(itemIndex) {
    return this.image.annotation.regions.filter(
      (region) =>
        region.type === "polygonregion" &&
        region.object === this.image &&
        (region.item_index ?? 0) === (itemIndex ?? 0) &&
        region.closed,
    );
  }
}
