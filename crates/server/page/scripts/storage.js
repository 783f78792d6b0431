// The browser's storage, which may be full, blocked or damaged. Small values go to Web Storage, whose writes are done
// at once and so survive a reload straight after a key press. Chats and pictures go to IndexedDB, which has the room.

import { openDB } from "../vendor/idb/index.js";
import { notify } from "./notice.js";

/** Two servers under one proxy share an origin, and must not get each other's chats or keys. */
export const NAMESPACE = `celer:${location.pathname}`;

/** @typedef {"localStorage" | "sessionStorage"} Area The first is shared by all tabs, and the second goes with its tab. */

/**
 * @param {Area} area
 * @param {string} name
 * @returns {any} `null` if there is no such value, or it can't be read.
 */
export function readValue(area, name) {
  try {
    return JSON.parse(window[area].getItem(`${NAMESPACE}:${name}`) ?? "null");
  } catch {
    return null;
  }
}

/**
 * @param {Area} area
 * @param {string} name
 * @param {unknown} value `null` removes the value.
 */
export function writeValue(area, name, value) {
  try {
    if (value === null) window[area].removeItem(`${NAMESPACE}:${name}`);
    else window[area].setItem(`${NAMESPACE}:${name}`, JSON.stringify(value));
    reportSaved(`your ${name}`);
  } catch (error) {
    if (value !== null) reportUnsaved(`your ${name}`, error);
  }
}

/** @type {Promise<any> | undefined} */
let opened;

/**
 * The database, as the idb library wraps it. It has the stores `chats` and `pictures`.
 * @returns {Promise<any>}
 */
export async function database() {
  opened ??= openDB(NAMESPACE, 1, {
    upgrade(/** @type {IDBDatabase} */ created) {
      created.createObjectStore("chats", { keyPath: "id" });
      created.createObjectStore("pictures");
    },
    // A newer page in another tab can upgrade the database only once this one has let go.
    blocking: async () => (await opened).close(),
    // The user has cleared the site's data.
    terminated() {
      opened = undefined;
    },
  });
  return opened;
}

/**
 * What could not be saved, such as "your draft", each with its error.
 * @type {Map<string, unknown>}
 */
const unsaved = new Map();

/**
 * @param {string} what
 * @param {unknown} error
 */
export function reportUnsaved(what, error) {
  unsaved.set(what, error);
  drawNotice();
}

/** @param {string} what */
export function reportSaved(what) {
  if (unsaved.delete(what)) drawNotice();
}

function drawNotice() {
  const things = new Intl.ListFormat("en").format(unsaved.keys());
  const isFull = [...unsaved.values()].some((error) => error instanceof DOMException && error.name === "QuotaExceededError");
  const cause = isFull ? "is full. Delete some chats to make room" : "is blocked or damaged";
  notify("storage", things && `A reload will lose ${things}, because the browser's storage ${cause}.`);
}
