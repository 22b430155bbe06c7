// Requests to the ML backend, through Label Studio. docs/editor-protocol.md describes the format.

const REQUEST_TIMEOUT_MS = 105_000; // slightly above Label Studio's own timeout for the backend
const SEARCH_POLL_DELAY_MS = 200;
const SHAPE_DECIMALS = 4; // of a percentage

async function requestJson(path, options) {
  // The first release of the script, if also installed, rewrites every request that is made with a URL string.
  const request = new Request(`${window.APP_SETTINGS?.hostname ?? ""}/api/${path}`, options);
  const response = await fetch(request).catch((error) => {
    throw new Error(`The request to Label Studio failed (${error.message}).`);
  });
  if (!response.ok) throw new Error(`Label Studio responded with HTTP ${response.status}.`);
  return response.json();
}

/** Post `state` as `context.fourclick`, and return the backend's response. */
async function requestBackend({ backendId, taskId }, state, ...signals) {
  const { data } = await requestJson(`ml/${backendId}/interactive-annotating`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ task: taskId, context: { result: [], fourclick: state } }),
    signal: AbortSignal.any([...signals, AbortSignal.timeout(REQUEST_TIMEOUT_MS)]),
  });
  if (!data) throw new Error("The backend did not respond. Run `fourclick doctor`.");
  if (data.error) throw new Error(data.error);
  return data;
}

export function fetchPredictions(taskId) {
  return requestJson(`predictions/?task=${taskId}`);
}

/** Return the project's interactive backend, or null if it has none or that is not fourclick. */
export async function fetchBackend(projectId) {
  const backend = (await requestJson(`ml?project=${projectId}`)).find((candidate) => candidate.is_interactive);
  return backend && /fourclick/i.test(`${backend.title} ${backend.model_version}`) ? backend : null;
}

/**
 * @param {{backendId: number, taskId: number}} route
 * @param {import("./interaction.js").Interaction} interaction
 * @param {?string} label The class, as results store it.
 * @param {object[]} targetItems The result items of the polygon to correct, or [].
 * @param {AbortSignal} signal
 * @returns {Promise<?object[]>} Result items.
 */
export async function requestPrediction(route, interaction, label, targetItems, signal) {
  const payload = {
    id: interaction.id,
    prompts: interaction.prompts.map((prompt, index) => serializePrompt(interaction, prompt, index)),
    label,
    target: targetItems,
    is_target_tentative: Boolean(interaction.target?.isTentative),
  };
  return (await requestBackend(route, { interaction: payload }, signal)).result;
}

/**
 * Repeat a search request until it has a result. Each one is complete, so that any replica can serve it.
 * @param {{backendId: number, taskId: number}} route
 * @param {object} search A `Subject`, with `id`, `label`, and `shapes` as {role, points} in percent.
 * @param {AbortSignal} signal
 * @param {function(number): void} onProgress
 * @returns {Promise<{result: object[], threshold: number}>}
 */
export async function requestSearch(route, search, signal, onProgress) {
  const shapes = search.shapes.map(({ role, points }) => {
    const value = { points: points.map((point) => point.map((percent) => Number(percent.toFixed(SHAPE_DECIMALS)))) };
    return { type: "polygon", role, value, ...serializeImage(search) };
  });
  for (;;) {
    const response = await requestBackend(route, { search: { id: search.id, label: search.label, shapes } }, signal);
    if (response.progress === undefined) throw new Error("The backend is older than the script. Update fourclick.");
    if (response.result) return response;
    onProgress(response.progress);
    await new Promise((resolve) => setTimeout(resolve, SEARCH_POLL_DELAY_MS));
  }
}

/** A failure is ignored, since the backend also stops a search that is no longer polled. */
export function cancelSearch(route, searchId) {
  requestBackend(route, { cancelled_search_id: searchId }).catch(() => {});
}

function serializeImage({ imageName, itemIndex, size: [width, height] }) {
  return { to_name: imageName, item_index: itemIndex, original_width: width, original_height: height };
}

function serializePrompt(interaction, prompt, index) {
  const [width, height] = interaction.size;
  const points = prompt.points.map(([x, y]) => [(100 * x) / width, (100 * y) / height]);
  const [[x, y], [right, bottom] = []] = points;
  const [type, value] = {
    click: ["keypoint", { x, y }],
    box: ["rectangle", { x, y, width: right - x, height: bottom - y }],
    stroke: [
      "brush",
      { touches: [{ relativePoints: points.flat(), relativeStrokeWidth: (100 * prompt.width) / width }] },
    ],
  }[prompt.shape];
  return { id: String(index), type, prompt_type: prompt.type, value, ...serializeImage(interaction) };
}
