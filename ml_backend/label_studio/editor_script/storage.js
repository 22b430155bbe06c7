// State that this tab keeps over a reload or a task switch.

const STORAGE_FORMAT = 1;

/** Return the object that `storeState` stored, or null. */
export function loadState(storageKey) {
  const stored = JSON.parse(sessionStorage.getItem(storageKey));
  return stored?.format === STORAGE_FORMAT ? stored : null;
}

/** Store the object `state`, or remove the entry for null. */
export function storeState(storageKey, state) {
  const json = JSON.stringify({ format: STORAGE_FORMAT, ...state });
  if (!state) sessionStorage.removeItem(storageKey);
  else if (json !== sessionStorage.getItem(storageKey)) sessionStorage.setItem(storageKey, json);
}
