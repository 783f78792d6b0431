// Starts the page, and joins its parts. The address's fragment names the open chat, so reload and Back work.

import { archive } from "./archive.js";
import { ask } from "./ask.js";
import { Chat } from "./chat.js";
import { clearDraft, messageBox, returnDraft, takeDraft } from "./composer.js";
import { $, confirmDeletion } from "./dom.js";
import { isRejected } from "./endings.js";
import { followEnd, setFollows } from "./follow.js";
import { preferModel, refreshModels } from "./models.js";
import { forgetSettings } from "./settings.js";
import { openSettings } from "./settings-dialog.js";
import { drawSidebar, uncoverChat } from "./sidebar.js";
import { isComposing } from "./text-box.js";
import { Transcript } from "./transcript.js";

/** The open chat. A reply in any other goes on in the background. */
let chat = new Chat();
let pendingFrame = 0;

const transcript = new Transcript({
  askAgain(exchange, { question = exchange.question, dropsTurns } = {}) {
    ask(chat, { ...exchange, question }, { replaces: exchange, dropsTurns });
    followEnd();
    messageBox.focusUnlessTouch();
  },
  startOver(exchange) {
    if (isRejected(exchange)) returnDraft(exchange);
    startChat();
  },
  switchTo(version) {
    setFollows(false);
    chat.switchTo(version);
    transcript.focusVersions(version);
  },
});

function draw() {
  // It was deleted, here or in another tab.
  if (chat.exchanges.length && !archive.chats.has(chat)) return open(new Chat());
  const address = archive.chats.has(chat) ? `#${chat.id}` : "";
  if (address !== location.hash) history.replaceState(null, "", location.pathname + location.search + address);
  document.title = address ? `${chat.title} · celer` : "celer";
  if (!chat.running && document.activeElement === $("#stop")) messageBox.focusUnlessTouch();
  $("#stop").hidden = !chat.running;
  $("#send").ariaDisabled = String(Boolean(chat.running));
  transcript.draw(chat);
  drawSidebar(chat);
}

/** Draws at most once a frame, however fast the tokens come. */
function drawProgress() {
  cancelAnimationFrame(pendingFrame);
  pendingFrame = requestAnimationFrame(() => transcript.drawProgress(chat));
}

/** @param {Chat} next */
function open(next) {
  chat.removeEventListener("progress", drawProgress);
  chat = next;
  chat.addEventListener("progress", drawProgress);
  preferModel(chat.branch().at(-1)?.model);
  draw();
  followEnd();
}

function openAddressed() {
  open(archive.find(location.hash.slice(1)) ?? new Chat());
}

function startChat() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  open(new Chat());
  uncoverChat();
  messageBox.focusUnlessTouch();
}

async function deleteEverything() {
  if (!(await confirmDeletion("Delete all your chats, your settings, the key and the draft from this browser?"))) return;
  /** @type {HTMLDialogElement} */ ($("#settings")).close();
  forgetSettings();
  clearDraft();
  await archive.deleteAll();
  refreshModels();
}

const started = archive.open().then(() => {
  archive.addEventListener("change", draw);
  addEventListener("hashchange", openAddressed);
  openAddressed();
});
refreshModels();

$("#composer").onsubmit = async (event) => {
  event.preventDefault();
  await started;
  messageBox.focusUnlessTouch();
  const draft = !chat.running && takeDraft();
  if (!draft) return;
  archive.keep(chat);
  ask(chat, { ...draft, parent: chat.leaf });
  followEnd();
};
$("#stop").onclick = () => chat.stop();
$("#new-chat").onclick = startChat;
$("#open-settings").onclick = () => openSettings("system");
$("#delete-all").onclick = deleteEverything;
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || isComposing(event) || document.querySelector("dialog[open]")) return;
  if ($("main").inert) uncoverChat();
  else chat.stop();
});
// Models may have been downloaded, or the server restarted, while the user was elsewhere.
document.addEventListener("visibilitychange", () => document.hidden || refreshModels());
