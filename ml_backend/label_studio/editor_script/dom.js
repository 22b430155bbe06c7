// DOM helpers and the style sheet. All text is inserted as text nodes.

const STYLES = `
#fourclick-panel { display: flex; gap: 4px; align-items: center; height: 32px; margin-bottom: 4px; font-size: 13px;
  white-space: nowrap; contain: inline-size; overflow: hidden; }
#fourclick-panel button, .fourclick-popup button { flex: none; padding: 2px 8px; border: 1px solid #8886;
  border-radius: 4px; background: none; color: inherit; font: inherit; cursor: pointer; }
#fourclick-panel button[aria-pressed=true] { border-color: #4c5fa9; background: #4c5fa9; color: #fff; }
#fourclick-panel kbd { margin-left: 6px; font: inherit; opacity: 0.6; text-transform: uppercase; }
#fourclick-status { min-width: 0; margin-left: 8px; overflow: hidden; text-overflow: ellipsis; }
#fourclick-busy { flex: none; margin-left: 8px; font-weight: bold; }
.fourclick-overlay { position: absolute; inset: 0; z-index: 1; width: 100%; height: 100%; pointer-events: none; }
.fourclick-hovered { fill: #ff1744; }
.fourclick-popup { position: fixed; left: 50%; z-index: 10000; max-width: min(680px, 90vw); padding: 10px 16px;
  border-radius: 6px; background: #263238; color: #fff; font: 14px/1.5 sans-serif; transform: translateX(-50%); }
#fourclick-message { bottom: 72px; pointer-events: none; }
#fourclick-error { top: 8px; background: #b71c1c; }
#fourclick-error button { margin-left: 8px; border-color: #fff; }
#fourclick-legend { top: 25%; width: max-content; }
#fourclick-legend th { padding-right: 16px; text-align: left; white-space: nowrap; }
/* A label row whose labels the script has hidden, and its title. */
.lsf-labels:not(:has(.lsf-label:not(.lsf-label_hidden))),
div:has(> :is(h1, h2, h3, h4, h5):first-child + .lsf-labels:last-child):not(:has(.lsf-label:not(.lsf-label_hidden))) {
  display: none !important; }
`;
const SVG_TAGS = ["svg", "g", "use", "path", "circle", "polygon", "polyline"];
const renderedJson = new WeakMap();

export function installStyles() {
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(STYLES);
  document.adoptedStyleSheets = [...document.adoptedStyleSheets, sheet];
}

/** Create a DOM node from a string, or from [tag, attributes, ...children]. */
export function createNode(description) {
  if (typeof description === "string") return document.createTextNode(description);
  const [tag, attributes, ...children] = description;
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean).map(createNode));
  return element;
}

/** Describe a button that runs `command`. See `View.handleClick`. */
export function describeButton(command, title, key, attributes = {}) {
  return ["button", { type: "button", "data-fourclick": command, ...attributes }, title, key && ["kbd", {}, key]];
}

/** Replace the children of `element` if their descriptions changed. Falsy descriptions are skipped. */
export function renderChildren(element, descriptions) {
  const json = JSON.stringify(descriptions);
  if (renderedJson.get(element) === json) return;
  renderedJson.set(element, json);
  element.replaceChildren(...descriptions.filter(Boolean).map(createNode));
}

/** Show a popup with the children `descriptions`, or remove it for null. */
export function renderPopup(id, descriptions) {
  const element = document.getElementById(id);
  if (!descriptions) return element?.remove();
  const popup =
    element ?? document.body.appendChild(createNode(["div", { id, class: "fourclick-popup", role: "alert" }]));
  renderChildren(popup, descriptions);
}
