// A model's reply on the page: its reasoning, its answer, what went wrong, and its controls.

import { copyWith } from "./clipboard.js";
import { $, element } from "./dom.js";
import { ENDINGS, explain, isRejected } from "./endings.js";
import { setFollows } from "./follow.js";
import { MarkdownView } from "./markdown/view.js";
import { openSettings } from "./settings-dialog.js";

/**
 * @typedef {import("./chat.js").Chat} Chat
 * @typedef {import("./chat.js").Exchange} Exchange
 */

export class ReplyView {
  #node;
  #commands;
  #editQuestion;
  #reasoning;
  #answer;
  #showsSource = false;

  /**
   * @param {HTMLElement} node
   * @param {import("./transcript.js").Commands} commands
   * @param {() => void} editQuestion
   */
  constructor(node, commands, editQuestion) {
    this.#node = node;
    this.#commands = commands;
    this.#editQuestion = editQuestion;
    this.#reasoning = new MarkdownView($(".reasoning", node));
    this.#answer = new MarkdownView($(".answer", node));
  }

  /**
   * @param {Chat} chat
   * @param {Exchange} exchange
   */
  draw(chat, exchange) {
    const isGrowing = chat.running?.exchange === exchange;
    this.#node.classList.toggle("growing-reply", isGrowing);
    this.#drawText(chat, exchange);
    this.#drawControls(chat, exchange);
    this.#drawVersions(chat, exchange);
    this.#drawProblem(chat, exchange);
    const waiting = chat.running?.awaitsModel ? `Loading ${exchange.model}…` : "Reading…";
    $(".figures", this.#node).textContent = isGrowing && !exchange.tokens ? waiting : figures(exchange);
  }

  /**
   * @param {Chat} chat
   * @param {Exchange} exchange
   */
  #drawText(chat, exchange) {
    const manner = { isGrowing: chat.running?.exchange === exchange, isSource: this.#showsSource };
    /** @type {HTMLDetailsElement} */
    const details = $("details", this.#node);
    details.hidden = !exchange.reasoning;
    details.ontoggle = () => this.#drawText(chat, exchange);
    // Whoever opens the reasoning of a finished reply wants to read it from its start.
    $("summary", details).onclick = () => manner.isGrowing || setFollows(false);
    if (details.open) this.#reasoning.show(exchange.reasoning, manner);
    this.#answer.show(exchange.answer, manner);
  }

  /**
   * @param {Chat} chat
   * @param {Exchange} exchange
   */
  #drawControls(chat, exchange) {
    const [copy, source, regenerate] = [".copy", ".source", ".regenerate"].map((name) => $(name, this.#node));
    copy.hidden = !exchange.answer;
    copy.onclick = () => copyWith(copy, exchange.answer);
    source.hidden = !exchange.answer && !exchange.reasoning;
    source.ariaPressed = String(this.#showsSource);
    source.onclick = () => {
      this.#showsSource = !this.#showsSource;
      this.draw(chat, exchange);
    };
    regenerate.hidden = chat.running?.exchange === exchange;
    regenerate.toggleAttribute("disabled", Boolean(chat.running));
    regenerate.onclick = () => this.#commands.askAgain(exchange);
  }

  /**
   * @param {Chat} chat
   * @param {Exchange} exchange
   */
  #drawVersions(chat, exchange) {
    const versions = chat.versions(exchange);
    const place = versions.indexOf(exchange);
    $(".versions", this.#node).hidden = versions.length < 2;
    $(".place", this.#node).textContent = `${place + 1} / ${versions.length}`;
    for (const [name, version] of Object.entries({ previous: versions[place - 1], next: versions[place + 1] })) {
      const button = $(`.${name}`, this.#node);
      button.toggleAttribute("disabled", !version || Boolean(chat.running));
      button.onclick = () => this.#commands.switchTo(version);
    }
  }

  /**
   * @param {Chat} chat
   * @param {Exchange} exchange
   */
  #drawProblem(chat, exchange) {
    const problem = $(".problem", this.#node);
    const sentence = explain(exchange.ending, exchange.detail);
    problem.hidden = !sentence || chat.running?.exchange === exchange;
    if (problem.hidden) return;

    const isLast = chat.leaf === exchange.id;
    const isLeftOut = !isLast && isRejected(exchange);
    $("p", problem).textContent = isLeftOut ? `${sentence}\nThe model does not see this message.` : sentence;
    const canDrop = chat.history(exchange.parent).length > (isRejected(exchange) ? 0 : exchange.dropped);
    const remedies = isLast ? ENDINGS[exchange.ending].remedies.filter((remedy) => remedy !== "drop" || canDrop) : [];
    $(".buttons", problem).replaceChildren(...remedies.map((remedy) => this.#remedyButton(remedy, exchange)));
  }

  /**
   * @param {import("./endings.js").Remedy} remedy
   * @param {Exchange} exchange
   * @returns {HTMLButtonElement}
   */
  #remedyButton(remedy, exchange) {
    const { askAgain, startOver } = this.#commands;
    const button = {
      retry: { textContent: "Retry", onclick: () => askAgain(exchange) },
      drop: { textContent: "Drop old turns", onclick: () => askAgain(exchange, { dropsTurns: true }) },
      restart: { textContent: "Start again", onclick: () => startOver(exchange) },
      settings: { textContent: "Enter the key", onclick: () => openSettings("key") },
      edit: { textContent: "Change the message", onclick: this.#editQuestion },
    }[remedy];
    return element("button", { type: "button", ...button });
  }
}

/**
 * @param {Exchange} exchange
 * @returns {string}
 */
function figures({ model, tokens, tokensPerSecond, ending }) {
  const parts = [
    tokens && model.split("/").at(-1),
    tokens && (tokens === 1 ? "1 token" : `${tokens} tokens`),
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tok/s`,
    ending === "stopped" && ending,
  ];
  return parts.filter(Boolean).join(" · ");
}
