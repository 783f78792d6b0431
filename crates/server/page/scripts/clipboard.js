// Copying text, also on a page that is served over plain HTTP.

import { announce, element } from "./dom.js";

const FEEDBACK_MS = 1500;

/**
 * Copies a text, and says on the button whether that worked.
 * @param {HTMLElement} button
 * @param {string} text
 */
export async function copyWith(button, text) {
  // Only a secure context has the Clipboard API.
  const isCopied = navigator.clipboard
    ? await navigator.clipboard.writeText(text).then(() => true, () => copyBySelection(text))
    : copyBySelection(text);
  button.textContent = isCopied ? "Copied" : "The browser refused to copy";
  announce(button.textContent);
  setTimeout(() => {
    button.textContent = "Copy";
  }, FEEDBACK_MS);
}

/**
 * @param {string} text
 * @returns {boolean}
 */
function copyBySelection(text) {
  const focused = /** @type {HTMLElement | null} */ (document.activeElement);
  const holder = element("textarea", { className: "unseen", value: text, readOnly: true });
  document.body.append(holder);
  holder.select();
  const isCopied = document.execCommand("copy");
  holder.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}
