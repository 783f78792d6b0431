// The list of chats. It stands beside the conversation on a wide screen, and covers it on a narrow one.

import { archive } from "./archive.js";
import { $, confirmDeletion, element, say } from "./dom.js";

/** @typedef {import("./chat.js").Chat} Chat */

const narrowScreen = matchMedia("(max-width: 56rem)");
const [sidebar, toggle] = [$("#sidebar"), $("#toggle-chats")];
/** What the list shows. Drawing it again for nothing would take the focus, or a click that has begun. */
let drawn = "";

/** @param {Chat} open */
export function drawSidebar(open) {
  const chats = [...archive.chats].sort((a, b) => b.updated - a.updated);
  const unreadable = `Stored chats that this page can't read: ${archive.unreadable}. They have been left as they are.`;
  say($("#chats-note"), archive.unreadable ? unreadable : chats.length ? "" : "Your chats will be listed here.");

  const wanted = JSON.stringify(chats.map((chat) => [chat.id, chat.title]));
  if (wanted !== drawn) $("#chats").replaceChildren(...chats.map(entry));
  drawn = wanted;
  for (const [index, link] of sidebar.querySelectorAll("a").entries()) {
    link.ariaCurrent = chats[index] === open ? "page" : null;
    link.classList.toggle("running", Boolean(chats[index].running));
  }
}

/** Closes the list if it covers the conversation. */
export function uncoverChat() {
  if (narrowScreen.matches) setOpen(false);
}

/**
 * @param {Chat} chat
 * @returns {HTMLLIElement}
 */
function entry(chat) {
  const { id, title } = chat;
  const link = element("a", { href: `#${id}`, title, dir: "auto", onclick: uncoverChat }, title);
  const remove = element("button", { type: "button", className: "icon bin", title: "Delete", ariaLabel: `Delete “${title}”` });
  remove.onclick = async () => {
    if (!(await confirmDeletion(`Delete the chat “${title}”?`))) return;
    toggle.focus();
    archive.delete(chat);
  };
  return element("li", {}, link, remove);
}

/** @param {boolean} isOpen */
function setOpen(isOpen) {
  sidebar.hidden = !isOpen;
  toggle.ariaExpanded = String(isOpen);
  $("main").inert = isOpen && narrowScreen.matches;
}

toggle.onclick = () => setOpen(Boolean(sidebar.hidden));
narrowScreen.onchange = () => setOpen(!narrowScreen.matches);
setOpen(!narrowScreen.matches);
