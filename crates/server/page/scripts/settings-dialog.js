// The dialog in which the settings are changed.

import { $, say } from "./dom.js";
import { refreshModels } from "./models.js";
import { changeSettings, settings } from "./settings.js";
import { isComposing } from "./text-box.js";

const MAX_TEMPERATURE = 2;

/** @type {HTMLDialogElement} */
const dialog = $("#settings");
/** @type {HTMLInputElement[]} */
const [system, temperature, key, remember] = [$("#system"), $("#temperature"), $("#key"), $("#remember")];

/** @param {"system" | "key"} field The one that gets the focus. */
export function openSettings(field) {
  system.value = settings.system;
  temperature.value = String(settings.temperature ?? "");
  key.value = settings.key;
  remember.checked = settings.remembersKey;
  showMistakes(new Map());
  dialog.showModal();
  ({ system, key })[field].focus();
}

/**
 * Saves the fields that are valid.
 * @returns {Map<HTMLInputElement, string>} What is wrong with each of the others.
 */
function save() {
  const mistakes = new Map();
  // The field takes text, since a number field silently drops a decimal comma and turns 0,7 into 7.
  const digits = temperature.value.normalize("NFKC").trim().replace(",", ".");
  if (/^(\d+\.?\d*|\.\d+)?$/.test(digits) && Number(digits) <= MAX_TEMPERATURE) {
    changeSettings({ temperature: digits ? Number(digits) : null });
  } else {
    mistakes.set(temperature, `The temperature must be a number from 0 to ${MAX_TEMPERATURE}, such as 0.7, or be left empty.`);
  }
  // A header can hold nothing else.
  if (/^[ -~]*$/.test(key.value.trim())) {
    changeSettings({ key: key.value.trim(), remembersKey: remember.checked });
  } else {
    mistakes.set(key, "An API key has only ASCII letters, digits and punctuation.");
  }
  refreshModels();
  return mistakes;
}

/** @param {Map<HTMLInputElement, string>} mistakes */
function showMistakes(mistakes) {
  for (const field of [temperature, key]) field.ariaInvalid = String(mistakes.has(field));
  say($("#settings-error"), [...mistakes.values()].join("\n"));
  [...mistakes.keys()][0]?.focus();
}

system.oninput = () => changeSettings({ system: system.value });
$("#settings-form").onsubmit = (event) => {
  const mistakes = save();
  showMistakes(mistakes);
  if (mistakes.size) event.preventDefault();
};
dialog.oncancel = save;
dialog.onkeydown = (event) => {
  // Escape that discards a word of an input method must not close the dialog too.
  if (event.key === "Escape" && isComposing(event)) event.preventDefault();
};
