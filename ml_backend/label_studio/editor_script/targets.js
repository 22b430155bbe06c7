// Which finished polygon a prompt corrects. `target_selection.py` has the same rules for the stock editor.
import { isSameClass } from "./controls.js";
import { computeAreaDistance, computeBoundaryDistance, computeBounds, isNearBounds } from "./geometry.js";

/** The largest distance of a prompt from its object, as a fraction of the object's longer side. */
export const MAX_DISTANCE_RATIO = 0.25;

export function startsNewObject(prompt) {
  return prompt.type === "extreme" || prompt.shape === "box";
}

/**
 * @param {{id: string, points: number[][], className: ?string}[]} polygons The candidates, in image pixels.
 * @param {{shape: string, type: string, points: number[][]}} prompt An interaction's first prompt, unless `startsNewObject`.
 * @param {?string} className The active class.
 * @param {?string} selectedId The polygon that was selected when the prompt was made.
 * @returns {?{id: string, isTentative: boolean}} A tentative target is dropped by the backend if the model predicts a
 *   separate object at the prompt.
 */
export function selectTarget(polygons, prompt, className, selectedId) {
  const selected = polygons.find((polygon) => polygon.id === selectedId);
  if (selected && isNearBounds(selected.points, prompt.points, 2 * MAX_DISTANCE_RATIO)) {
    return { id: selected.id, isTentative: false };
  }
  const getMaxDistance = (polygon) => MAX_DISTANCE_RATIO * computeBounds(polygon.points).longerSide;
  const getDistance = (polygon) => computeAreaDistance(polygon.points, prompt.points);
  const hasActiveClass = (polygon) => isSameClass(polygon.className, className);
  const nearby = polygons.filter((polygon) => isNearBounds(polygon.points, prompt.points, MAX_DISTANCE_RATIO));
  const touched = nearby.filter((polygon) => getDistance(polygon) === 0);

  let matches = touched.filter(hasActiveClass);
  let isTentative = false;
  if (prompt.type === "contour") {
    const distances = nearby.map((polygon) => computeBoundaryDistance(polygon.points, prompt.points[0]));
    const limit = 2 * Math.min(...distances);
    matches = nearby.filter((polygon, index) => distances[index] <= Math.min(limit, getMaxDistance(polygon)));
  } else if (prompt.type === "negative") {
    if (touched.length === 1) matches = touched;
  } else if (!matches.length) {
    matches = nearby.filter((polygon) => hasActiveClass(polygon) && getDistance(polygon) <= getMaxDistance(polygon));
    isTentative = true;
  } else if (prompt.shape === "click") {
    matches = []; // the click adds nothing to that polygon, so it starts an overlapping object
  }
  return matches.length === 1 ? { id: matches[0].id, isTentative } : null;
}
