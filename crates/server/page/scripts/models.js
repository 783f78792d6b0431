// The server's chat models, and the choice among them.

import { Failure, listModels } from "./api.js";
import { $, element } from "./dom.js";
import { explain } from "./endings.js";
import { notify } from "./notice.js";
import { changeSettings, settings } from "./settings.js";

/** @typedef {import("./api.js").Model} Model */

/** @type {HTMLSelectElement} */
const picker = $("#model");
/** @type {Model[]} */
let models = [];
/** The model that the open chat last used, or that the user chose since. */
let preferred = settings.model;
/** @type {Promise<Model[]>} */
let latestListing;

/**
 * Asks the server for its models. Listing them loads none.
 * @returns {Promise<Failure | null>}
 */
export async function refreshModels() {
  latestListing = listModels();
  let failure = null;
  try {
    models = (await newestList()).filter((model) => model.capabilities.includes("completion"));
    if (!models.length) failure = new Failure("no-models");
  } catch (error) {
    failure = Failure.from(error);
  }
  draw();
  notify("server", failure ? explain(failure.ending, failure.message) : "");
  return failure;
}

/**
 * The answer to the last call, since an earlier one may have had another key and may come later.
 * @returns {Promise<Model[]>}
 */
async function newestList() {
  const listing = latestListing;
  await Promise.allSettled([listing]);
  return listing === latestListing ? listing : newestList();
}

/**
 * The model to ask. It throws a `Failure` if there is none.
 * @returns {Promise<Model>}
 */
export async function chosenModel() {
  const failure = models.length ? null : await refreshModels();
  // From here on, the reply says what is wrong.
  notify("server", "");
  const model = describeModel(picker.value);
  if (!model) throw failure;
  return model;
}

/**
 * @param {string} id
 * @returns {Model | undefined}
 */
export function describeModel(id) {
  return models.find((model) => model.id === id);
}

/** @returns {boolean} */
export function chosenModelSees() {
  return describeModel(picker.value)?.capabilities.includes("vision") ?? false;
}

/**
 * Selects a model if the server has it, or else the one that the user chose last.
 * @param {string | undefined} id
 */
export function preferModel(id) {
  preferred = id || settings.model;
  draw();
}

function draw() {
  const ids = models.map((model) => model.id);
  const chosen = [preferred, settings.model, picker.value].map(describeModel).find(Boolean);
  // Replacing the options would close the list under the user's pointer.
  if (ids.join() !== [...picker.options].map((option) => option.value).join()) {
    picker.replaceChildren(...ids.map((id) => element("option", { value: id }, id)));
  }
  picker.value = (chosen ?? models.find((model) => model.loaded) ?? models[0])?.id ?? "";
  picker.hidden = !models.length;
  $("#attach").hidden = !chosenModelSees();
}

picker.onchange = () => {
  changeSettings({ model: picker.value });
  preferModel(picker.value);
};
