// The user's settings, which all chats and tabs share.

import { readValue, writeValue } from "./storage.js";

/**
 * @typedef {object} Settings
 * @property {string} system
 * @property {number | null} temperature
 * @property {string} model The one that the user chose last.
 * @property {string} key
 * @property {boolean} remembersKey Whether the key outlives the tab. It is a secret, so the user has to ask for that.
 */

/** @returns {Settings} */
function read() {
  const text = (/** @type {unknown} */ value) => (typeof value === "string" ? value : "");
  const stored = readValue("localStorage", "settings");
  const rememberedKey = text(readValue("localStorage", "key"));
  return {
    system: text(stored?.system),
    temperature: Number.isFinite(stored?.temperature) ? stored.temperature : null,
    model: text(stored?.model),
    key: rememberedKey || text(readValue("sessionStorage", "key")),
    remembersKey: Boolean(rememberedKey),
  };
}

export const settings = read();

/** @param {Partial<Settings>} changes */
export function changeSettings(changes) {
  const { system, temperature, model, key, remembersKey } = Object.assign(settings, changes);
  writeValue("localStorage", "settings", { system, temperature, model });
  writeValue("localStorage", "key", remembersKey && key ? key : null);
  writeValue("sessionStorage", "key", !remembersKey && key ? key : null);
}

export function forgetSettings() {
  changeSettings({ system: "", temperature: null, model: "", key: "", remembersKey: false });
  writeValue("localStorage", "settings", null);
}

// Another tab has changed them. Without this, the next change here would put the old ones back.
addEventListener("storage", () => Object.assign(settings, read()));
