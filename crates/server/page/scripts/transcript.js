// The open chat on the page. An exchange keeps its nodes for as long as it is shown, and so its selection and focus.

import { $ } from "./dom.js";
import { QuestionView } from "./question-view.js";
import { ReplyView } from "./reply-view.js";

/**
 * @typedef {import("./chat.js").Chat} Chat
 * @typedef {import("./chat.js").Exchange} Exchange
 *
 * @typedef {object} Commands What the controls of an exchange can ask for.
 * @property {(exchange: Exchange, changes?: {question?: string, dropsTurns?: boolean}) => void} askAgain
 * @property {(exchange: Exchange) => void} startOver
 * @property {(version: Exchange) => void} switchTo
 */

/** @typedef {{node: HTMLElement, question: QuestionView, reply: ReplyView}} View */

export class Transcript {
  /**
   * The views of the exchanges that are shown, in order, by id.
   * @type {Map<string, View>}
   */
  #views = new Map();
  #commands;

  /** @param {Commands} commands */
  constructor(commands) {
    this.#commands = commands;
  }

  /** @param {Chat} chat */
  draw(chat) {
    const branch = chat.branch();
    const ids = new Set(branch.map((exchange) => exchange.id));
    for (const [id, { node }] of this.#views) {
      if (ids.has(id)) continue;
      node.remove();
      this.#views.delete(id);
    }

    const history = chat.history();
    const dropped = history.at(-1)?.dropped ?? 0;
    for (const exchange of branch) {
      // Two branches share only their start, so whatever is new goes at the end.
      const { node, question, reply } = this.#views.get(exchange.id) ?? this.#append(exchange);
      $(".horizon", node).hidden = !dropped || exchange !== history[dropped];
      question.draw(chat, exchange);
      reply.draw(chat, exchange);
    }
  }

  /**
   * Draws only the reply that is growing.
   * @param {Chat} chat
   */
  drawProgress(chat) {
    const exchange = chat.running?.exchange;
    if (exchange) this.#views.get(exchange.id)?.reply.draw(chat, exchange);
  }

  /**
   * Gives the focus to an exchange's switch between versions.
   * @param {Exchange} exchange
   */
  focusVersions({ id }) {
    const view = this.#views.get(id);
    if (view) $(".versions button:enabled", view.node).focus();
  }

  /**
   * @param {Exchange} exchange
   * @returns {View}
   */
  #append(exchange) {
    /** @type {HTMLTemplateElement} */
    const template = $("#exchange");
    const node = document.importNode($(".exchange", template.content), true);
    const question = new QuestionView($(".question", node), exchange, this.#commands);
    const reply = new ReplyView($(".assistant", node), this.#commands, () => question.edit());
    const view = { node, question, reply };
    this.#views.set(exchange.id, view);
    $("#turns").append(node);
    return view;
  }
}
