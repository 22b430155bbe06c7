// Loads a pre-annotation that is stored after its task was opened, as the editor would have done at that time.
import { fetchPredictions } from "./backend.js";
import { runTransaction } from "./editor.js";

const PREDICTION_POLL_INTERVAL_MS = 3000;
const MAX_PREDICTION_POLLS = 40;

/**
 * Poll for a prediction while the annotation is new and untouched.
 * @param {object} annotation
 * @param {string} backendTitle
 * @param {AbortSignal} signal
 * @param {function(): boolean} hasPendingInput Whether the annotator has begun work that is not yet a region.
 * @returns {Promise<boolean>} Whether a prediction was loaded.
 */
export async function loadLatePrediction(annotation, backendTitle, signal, hasPendingInput) {
  const { store } = annotation;
  const isUntouched = () =>
    !signal.aborted &&
    !(annotation.exists || annotation.draftId || annotation.submissionStarted || annotation.history.hasChanges) &&
    !(annotation.regions.length || hasPendingInput()) &&
    // With active learning, an empty prediction holds the task's position in the queue until it is filled in.
    store.annotationStore.predictions.every((prediction) => !prediction.regions.length);
  const project = window.dataManager?.store?.project;
  if (!project?.show_collab_predictions) return false;
  // The project's `model_version` is either one stored version or the title of the backend that provides them.
  const isDisplayable = ({ model_version: version }) =>
    project.model_version === backendTitle ? /^fourclick-/.test(version) : version === project.model_version;
  for (let pollIndex = 0; pollIndex < MAX_PREDICTION_POLLS; pollIndex++) {
    await new Promise((resolve) => setTimeout(resolve, PREDICTION_POLL_INTERVAL_MS));
    if (!isUntouched()) return false;
    const predictions = await fetchPredictions(store.task.id).catch(() => []);
    const prediction = predictions.filter(isDisplayable).sort((first, second) => second.id - first.id)[0];
    if (prediction?.result.length && isUntouched()) {
      runTransaction(annotation, () => {
        annotation.deserializeResults(prediction.result.map((item) => ({ ...item, origin: "prediction" })));
        annotation.parent_prediction = prediction.id;
      });
      annotation.reinitHistory(); // also cancels the draft, which only the annotator's own change should create
      return true;
    }
  }
  return false;
}
