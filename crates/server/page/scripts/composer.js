// The message box and its draft: the text, and the pictures that were pasted, dropped or chosen.

import { archive } from "./archive.js";
import { arePictures } from "./chat.js";
import { $, element } from "./dom.js";
import { chosenModelSees } from "./models.js";
import { notify } from "./notice.js";
import { readPicture, savePicture, thumbnail } from "./pictures.js";
import { readValue, writeValue } from "./storage.js";
import { TextBox } from "./text-box.js";

/**
 * @typedef {import("./pictures.js").Picture} Picture
 * @typedef {{question: string, pictures: Picture[]}} Draft
 */

export const messageBox = new TextBox($("#input"));
/** @type {HTMLInputElement} */
const chooser = $("#files");
/** @type {Picture[]} */
let pictures = [];

/**
 * Empties the box, unless there is nothing in it to send.
 * @returns {Draft | null}
 */
export function takeDraft() {
  const draft = { question: messageBox.text, pictures };
  if (!draft.question.trim() && !pictures.length) return null;
  // Another tab may have had the same draft, and removed a picture from it.
  for (const picture of pictures) savePicture(picture);
  clearDraft();
  return draft;
}

export function clearDraft() {
  notify("picture", "");
  messageBox.text = "";
  setPictures([]);
}

/**
 * Puts a question back in the box, before whatever the user has typed since.
 * @param {Draft} draft
 */
export function returnDraft(draft) {
  messageBox.text = [draft.question, messageBox.text].filter(Boolean).join("\n");
  setPictures([...draft.pictures, ...pictures]);
}

/** Each tab keeps its own draft. A new tab starts with the one that was written last. */
function saveDraft() {
  const draft = { question: messageBox.text, pictures };
  writeValue("sessionStorage", "draft", draft);
  writeValue("localStorage", "draft", draft);
}

function restoreDraft() {
  const draft = readValue("sessionStorage", "draft") ?? readValue("localStorage", "draft");
  if (typeof draft?.question !== "string" || !arePictures(draft.pictures)) return;
  // The user may have begun to type before the script arrived.
  messageBox.text ||= draft.question;
  pictures = draft.pictures;
  drawPictures();
}

/** @param {Picture[]} changed */
function setPictures(changed) {
  pictures = changed;
  drawPictures();
  saveDraft();
}

function drawPictures() {
  archive.draftPictures = pictures;
  const buttons = pictures.map((picture) => {
    const label = `Remove ${picture.name}`;
    const onclick = () => {
      setPictures(pictures.filter((other) => other !== picture));
      archive.release([picture]);
      messageBox.focusUnlessTouch();
    };
    return element("button", { type: "button", title: label, ariaLabel: label, onclick }, thumbnail(picture));
  });
  $("#attachments").replaceChildren(...buttons);
}

/** @param {File[]} files */
async function attach(files) {
  if (!chosenModelSees()) return notify("picture", "This model reads only text.");
  const complaints = [];
  for (const file of files) {
    try {
      const picture = await readPicture(file);
      setPictures([...pictures, picture]);
    } catch (error) {
      complaints.push(/** @type {Error} */ (error).message);
    }
  }
  notify("picture", complaints.join("\n"));
  messageBox.focusUnlessTouch();
}

messageBox.node.oninput = saveDraft;
$("#attach").onclick = () => chooser.click();
chooser.onchange = () => {
  attach([...(chooser.files ?? [])]);
  // Choosing the same file again must count as a change.
  chooser.value = "";
};
document.onpaste = (event) => {
  if (!event.clipboardData) return;
  const { files, types } = event.clipboardData;
  // A spreadsheet or a word processor offers a picture of what was copied, beside its text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
};
document.ondragover = (event) => {
  if (event.dataTransfer?.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
restoreDraft();
