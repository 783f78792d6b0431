// What the message box and the editor of a question share: their height, and their keys.

const touchScreen = matchMedia("(pointer: coarse)");
/** Safari ends a composition before it reports the key that ended it, and marks that key only with this code. */
const INPUT_METHOD_KEY = 229;

/**
 * Whether a key belongs to an input method, where Enter confirms a word and Escape discards it.
 * @param {KeyboardEvent} event
 * @returns {boolean}
 */
export function isComposing(event) {
  return event.isComposing || event.keyCode === INPUT_METHOD_KEY;
}

/** A text area that grows with its text, and submits its form on Enter. */
export class TextBox {
  /** @param {HTMLTextAreaElement} node */
  constructor(node) {
    this.node = node;
    node.addEventListener("input", () => this.#fit());
    node.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
      // A phone's keyboard has no Shift+Enter, so there Enter makes the line break.
      if (touchScreen.matches && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      node.form?.requestSubmit();
    });
  }

  /** @returns {string} */
  get text() {
    return this.node.value;
  }

  set text(text) {
    this.node.value = text;
    this.#fit();
  }

  /** On a phone the focus would bring up the keyboard, over the reply that the user wants to read. */
  focusUnlessTouch() {
    if (!touchScreen.matches) this.node.focus({ preventScroll: true });
  }

  /** The style sheet sizes the box by a hidden copy. Measuring it would shrink it for a moment, and scroll the chat. */
  #fit() {
    this.node.parentElement?.setAttribute("data-text", this.text);
  }
}
