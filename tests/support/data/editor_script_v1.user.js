// ==UserScript==
// @name         fourclick
// @description  Instant strokes, contour clicks, an accept key and error messages in Label Studio's editor
// @match        LABEL_STUDIO_URL/*
// @run-at       document-start
// @grant        none
// ==/UserScript==
(() => {
  "use strict";
  if (window.fourclick) return;
  window.fourclick = true;

  const annotation = () => window.Htx?.annotationStore?.selected;
  const liveRegions = () => annotation()?.regions.filter((region) => region.dynamic) ?? [];
  const isStroke = (region) =>
    region.type === "brushregion" &&
    region.labeling?.from_name.tiedChildren.every((label) => /^(in|ex)clude$/i.test(label.value));
  const signature = () => liveRegions().map((region) => `${region.id}:${region.touches?.length}`).join();
  const imageAt = (event) => annotation()?.objects.find((object) => object.stageRef?.content.contains(event.target));
  const toolOf = (image) => image?.getToolsManager().findSelectedTool();
  const isClickTool = (tool) => tool?.dynamic && tool.toolName.startsWith("KeyPoint");

  let selected = null; // the polygon that was selected at an object's first click
  let contour = []; // ids of the clicks that were made with Shift
  let sent = ""; // the signature of the last request
  let pressed = false;
  let lastClass = null;
  let lastTool = null;

  function tell(message) {
    document.getElementById("fourclick-message")?.remove();
    if (!message) return;
    const box = Object.assign(document.createElement("div"), { id: "fourclick-message", role: "alert" });
    box.textContent = `fourclick: ${message}`;
    box.style.cssText =
      "position:fixed;left:50%;bottom:72px;transform:translateX(-50%);z-index:10000;max-width:640px;" +
      "padding:12px 16px;border-radius:6px;background:#b71c1c;color:#fff;font:14px sans-serif;pointer-events:none";
    document.body.append(box);
    setTimeout(() => box.remove(), 10000);
  }

  // Each request gets all live prompts, whatever their tool or class, and the polygons as they are now.
  const plainFetch = window.fetch;
  window.fetch = async (address, options) => {
    if (!String(address).includes("/interactive-annotating") || !annotation()) return plainFetch(address, options);
    const live = new Set(liveRegions().map((region) => region.cleanId));
    const entries = annotation().serializeAnnotation({ fast: true });
    const body = JSON.parse(options.body);
    body.context = {
      result: entries.filter((entry) => live.has(entry.id)),
      fourclick: { result: entries.filter((entry) => live.has(entry.id) || entry.value?.points), selected, contour },
    };
    sent = signature();
    const response = await plainFetch(address, { ...options, body: JSON.stringify(body) });
    const reply = await response.clone().json().catch(() => ({}));
    tell(reply.data?.error ?? (reply.data ? null : "The backend did not answer. Run `fourclick doctor`."));
    return response;
  };

  // Submit would drop a suggestion, and save the clicks in its place.
  const guarded = new WeakSet();
  function guardSubmit(store) {
    guarded.add(store);
    for (const name of ["submitAnnotation", "updateAnnotation"]) {
      const save = store[name];
      const value = (...rest) => {
        if (annotation().suggestions.size || store.awaitingSuggestions) {
          return tell("Accept the suggestion (Enter) or reject it, and then submit.");
        }
        annotation().deleteAllDynamicregions(true);
        return save(...rest);
      };
      Object.defineProperty(store, name, { value, configurable: true });
    }
  }

  // The editor forgets the class whenever a region is deselected.
  function keepClass(current) {
    if (current.selectedRegions.length) return;
    const controls = [...current.names.values()].filter((tag) => tag.isLabeling);
    const classes = controls.filter((control) => control.type === "labels");
    lastClass = classes.flatMap((control) => control.selectedValues())[0] ?? lastClass;
    if (!controls.some((control) => control.isSelected)) classes[0]?.findLabel(lastClass)?.setSelected(true);
  }

  // The editor sends nothing after a stroke, a deleted click or an undo.
  function watch() {
    const current = annotation();
    if (!current?.regions || !window.Htx.autoAnnotation || current.isReadOnly()) return;
    if (!guarded.has(window.Htx)) guardSubmit(window.Htx);
    if (pressed || current.isDrawing) return;

    const strokes = current.regions.filter((region) => isStroke(region) && !region.dynamic);
    strokes.forEach((stroke) => stroke.makeDynamic());
    if (strokes.length) {
      // A stroke's label would stick to the accepted polygon.
      current.unselectAll();
      const tools = strokes[0].object.getToolsManager();
      const tool = tools.allTools().find((one) => one.dynamic && one.control.name === lastTool && isClickTool(one));
      if (tool) tools.selectTool(tool, true);
    }
    keepClass(current);

    const live = liveRegions();
    if (signature() === sent) return;
    sent = signature();
    if (live.length) window.Htx.events.invoke("regionFinishedDrawing", live.at(-1), live.slice(0, 1));
    else current.setSuggestions(null);
  }
  setInterval(watch, 50);

  function onMouse(event) {
    if (event.type === "mouseup") setTimeout(() => (pressed = false), 30);
    const image = imageAt(event);
    if (!image) return;
    const tool = toolOf(image);
    if (event.type === "mousedown") {
      pressed = true;
      if (isClickTool(tool)) lastTool = tool.control.name;
      const [only, other] = annotation().selectedRegions;
      const polygon = only?.type === "polygonregion" && !other ? only : null;
      if (!liveRegions().length) {
        selected = polygon?.cleanId ?? null;
        contour = [];
      }
      // While a polygon is selected, Ctrl+click would change the selection instead of placing a click.
      if (polygon && isClickTool(tool) && (event.ctrlKey || event.metaKey || event.shiftKey)) {
        lastClass = polygon.labeling?.mainValue[0] ?? lastClass;
        annotation().unselectAll();
        keepClass(annotation());
      }
    }
    // The editor ignores Shift+click, which leaves it free for contour clicks.
    if (!event.shiftKey || event.button !== 0 || !isClickTool(tool)) return;
    event.stopPropagation();
    if (event.type !== "mouseup") return;
    const before = liveRegions();
    image.event("click", new MouseEvent("click"), event.offsetX, event.offsetY);
    contour.push(...liveRegions().filter((region) => !before.includes(region)).map((region) => region.cleanId));
  }
  for (const type of ["mousedown", "mouseup", "click"]) window.addEventListener(type, onMouse, true);

  window.addEventListener(
    "keydown",
    (event) => {
      const plain = event.key === "Enter" && !(event.ctrlKey || event.metaKey || event.altKey || event.shiftKey);
      if (!plain || !annotation()?.suggestions.size || event.target.closest("input, textarea, select")) return;
      event.preventDefault();
      event.stopPropagation();
      annotation().acceptAllSuggestions();
      tell(null);
    },
    true,
  );
})();
