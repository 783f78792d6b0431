// A user's message on the page, and its editor.

import { $ } from "./dom.js";
import { setFollows } from "./follow.js";
import { thumbnail } from "./pictures.js";
import { isComposing, TextBox } from "./text-box.js";

/** @typedef {import("./chat.js").Exchange} Exchange */

export class QuestionView {
  #node;
  #exchange;
  #box;

  /**
   * @param {HTMLElement} node
   * @param {Exchange} exchange
   * @param {import("./transcript.js").Commands} commands
   */
  constructor(node, exchange, commands) {
    this.#node = node;
    this.#exchange = exchange;
    this.#box = new TextBox($("textarea", node));
    $(".user", node).append(...exchange.pictures.map(thumbnail), exchange.question);
    $(".edit", node).onclick = () => this.edit();
    $(".cancel", node).onclick = () => this.#cancel();
    $(".editor", node).onkeydown = (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      // Elsewhere, Escape stops the reply.
      event.stopPropagation();
      this.#cancel();
    };
    $(".editor", node).onsubmit = (event) => {
      event.preventDefault();
      const question = this.#box.text;
      if (question.trim() || exchange.pictures.length) commands.askAgain(this.#exchange, { question });
    };
  }

  /**
   * @param {import("./chat.js").Chat} chat
   * @param {Exchange} exchange
   */
  draw(chat, exchange) {
    this.#exchange = exchange;
    for (const button of [".edit", ".save"]) $(button, this.#node).toggleAttribute("disabled", Boolean(chat.running));
  }

  edit() {
    setFollows(false);
    this.#box.text = this.#exchange.question;
    this.#showEditor(true);
    this.#box.node.focus();
  }

  #cancel() {
    this.#showEditor(false);
    $(".edit", this.#node).focus();
  }

  /** @param {boolean} isShown */
  #showEditor(isShown) {
    $(".editor", this.#node).hidden = !isShown;
    for (const part of [".user", ".actions"]) $(part, this.#node).hidden = isShown;
  }
}
