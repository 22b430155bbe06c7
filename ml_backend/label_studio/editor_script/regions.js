// Changes to the annotation's regions. Each exported function adds at most one undo step.
import { findLabel, getResultValue, isStrokeControl } from "./controls.js";
import { createId, runTransaction } from "./editor.js";

export function findRegion(annotation, regionId) {
  return annotation.regions.find((region) => region.cleanId === regionId);
}

export function serializeRegion(region) {
  return region.results.map((result) => result.serialize()).filter(Boolean);
}

/** Return a string that changes whenever the polygon's vertices do. */
export function getShapeKey(region) {
  return region.points.map(({ x, y }) => `${x},${y}`).join(" ");
}

/** Show `resultItems` as the only suggestion, or clear it for null. */
export function showSuggestion(annotation, resultItems) {
  runTransaction(annotation, () => {
    annotation.setSuggestions(null);
    // A suggestion with the id of a selected or related region crashes the editor.
    const items = resultItems?.map(({ parentID: _, ...item }) => ({ ...item, id: `${item.id}-suggestion` }));
    if (items) annotation.deserializeResults(items, { suggestions: true });
  });
}

/** Add the regions of a response. Of a region that exists already, only the shape and its provenance change. */
export function commitResult(annotation, controls, resultItems) {
  const existingRegions = new Set(annotation.regions);
  const existingIds = new Set(annotation.regions.map((region) => region.cleanId));
  runTransaction(annotation, () => {
    for (const region of existingRegions) {
      const item = resultItems.find(({ id }) => id === region.cleanId);
      if (!item) continue;
      replaceShape(region, item);
      removeDuplicateClass(controls, region);
    }
    // One call for all new regions, since each call visits every region of the annotation.
    annotation.deserializeResults(resultItems.filter(({ id }) => !existingIds.has(id)));
    for (const region of annotation.regions.filter((other) => !existingRegions.has(other))) {
      for (const control of controls.attributeControls) {
        if (control.isSelected) region.setValue(control);
      }
    }
  });
}

/** Give each of `regions` the class `className` and no other. Return false if no control can store that class. */
export function relabelPolygons(annotation, controls, regions, className) {
  const label = findLabel(controls.classControls, className);
  if (!label) return false;
  const control = label.parent;
  const value = getResultValue(label);
  runTransaction(annotation, () => {
    for (const region of regions) {
      const classResults = region.results.filter(
        (result) => result.from_name === controls.selector || controls.classControls.includes(result.from_name),
      );
      const ownResult = classResults.find((result) => result.from_name === control);
      if (ownResult) {
        if (ownResult.mainValue.join() !== value) ownResult.setValue([value]);
      } else {
        const { resultType: type, valueType } = control;
        const result = { from_name: control, to_name: region.object, type, value: { [valueType]: [value] } };
        region.addResult({ ...result, score: classResults[0]?.score });
      }
      for (const result of classResults) {
        if (result !== ownResult) region.removeResult(result);
      }
      const provenance = region.meta?.fourclick;
      if (provenance && provenance.label !== value) {
        region.meta = { ...region.meta, fourclick: { ...provenance, label: value } };
        region.updateOriginOnEdit();
      }
    }
  });
  return true;
}

/** Delete the clicks and strokes that the stock editor or an older script left on the canvas. */
export function deleteLeftoverPrompts(annotation) {
  const isPromptControl = (control) => (control.type === "keypoint" && control.smartonly) || isStrokeControl(control);
  runTransaction(annotation, () => {
    for (const region of annotation.regions) {
      const isPrompt = region.dynamic || (!region.classification && isPromptControl(region.results[0].from_name));
      if (isPrompt) {
        region.setDrawing(true); // suppresses the editor's own request
        region.deleteRegion();
      }
    }
  });
}

function replaceShape(region, item) {
  const { pointSize: size, pointStyle: style } = region;
  region.selectedPoint = null;
  region.points = item.value.points.map(([x, y], index) => ({ id: createId(), x, y, index, size, style }));
  region.meta = { ...region.meta, fourclick: item.meta.fourclick };
  region.origin = item.origin;
  for (const node of [region, ...region.results]) node.score = item.score;
}

/** The stock editor repeats a polygon's class in a result of the class selector. */
function removeDuplicateClass(controls, region) {
  const result = region.results.find(({ from_name: control }) => control === controls.selector);
  const isDuplicate = !controls.classControls.includes(controls.selector) && result?.mainValue.length === 1;
  if (isDuplicate && result.tag?.value === controls.getRegionClass(region)) region.removeResult(result);
}
