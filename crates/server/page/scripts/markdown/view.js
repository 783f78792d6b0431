// Shows a model's text. A worker turns it into blocks of HTML, each of which is sanitized before it reaches the page.

import { copyWith } from "../clipboard.js";
import { $, element } from "../dom.js";
import { patch } from "./patch.js";
import { render } from "./renderer.js";
import { sanitize } from "./sanitize.js";

/** @typedef {{isGrowing: boolean, isSource: boolean}} Manner */

/** How much is drawn in one frame, so that the page answers the user meanwhile. */
const [BLOCKS_PER_FRAME, CHARACTERS_PER_FRAME] = [100, 16_000];
/** A growing text is rendered whole each time, so the pause after that grows with it. */
const [PAUSE_MS, PAUSE_MS_PER_CHARACTER] = [30, 0.004];

export class MarkdownView {
  #node;
  #wanted = { text: "", isGrowing: false, isSource: false };
  #isDrawing = false;
  /** Whether this text has proved too slow or too large to format. It is then shown as it is. */
  #isTooCostly = false;
  /**
   * The HTML that each child was made from.
   * @type {string[]}
   */
  #blocks = [];

  /** @param {HTMLElement} node */
  constructor(node) {
    this.#node = node;
    node.onclick = ({ target }) => {
      const code = target instanceof HTMLButtonElement && target.closest(".code");
      if (code) copyWith(target, $("code", code).textContent ?? "");
    };
  }

  /**
   * @param {string} text
   * @param {Manner} manner
   */
  show(text, { isGrowing, isSource }) {
    const old = this.#wanted;
    if (text === old.text && isGrowing === old.isGrowing && isSource === old.isSource) return;
    this.#wanted = { text, isGrowing, isSource };
    if (!this.#isDrawing) this.#catchUp();
  }

  async #catchUp() {
    this.#isDrawing = true;
    this.#node.ariaBusy = "true";
    for (let drawn; drawn !== this.#wanted; ) {
      drawn = this.#wanted;
      const { text, isGrowing, isSource } = drawn;
      const blocks = isSource || this.#isTooCostly ? null : await render(isGrowing ? withoutHalfFence(text) : text);
      if (!blocks && !isSource) this.#isTooCostly = true;
      await this.#draw(blocks ?? plainBlocks(text));
      if (isGrowing) await pause(PAUSE_MS + text.length * PAUSE_MS_PER_CHARACTER);
    }
    this.#node.ariaBusy = null;
    this.#isDrawing = false;
  }

  /** @param {string[]} blocks */
  async #draw(blocks) {
    const children = [...this.#node.children];
    let [count, characters] = [0, 0];
    for (const [index, html] of blocks.entries()) {
      if (html === this.#blocks[index]) continue;
      const block = build(html);
      if (children[index]) patch(children[index], block);
      else this.#node.append(block);
      count += 1;
      characters += html.length;
      if (count < BLOCKS_PER_FRAME && characters < CHARACTERS_PER_FRAME) continue;
      await new Promise(requestAnimationFrame);
      [count, characters] = [0, 0];
    }
    for (const child of children.slice(blocks.length)) child.remove();
    this.#blocks = blocks;
  }
}

/**
 * A text as it is, in pieces that end at line breaks where they can. One huge block can take minutes to lay out.
 * @param {string} text
 * @returns {string[]}
 */
function plainBlocks(text) {
  const pieces = text.match(/.{1,4000}(\n|$)|.{1,4000}/gsu) ?? [];
  return pieces.map((piece) => element("div", { className: "plain" }, piece).outerHTML);
}

/**
 * @param {string} html One block.
 * @returns {Element}
 */
function build(html) {
  const fragment = sanitize(withoutPiles(html));
  // The sanitizer lets no button through, so every button here is the page's own.
  for (const bar of fragment.querySelectorAll(".code-bar")) {
    bar.append(element("button", { type: "button", title: "Copy the code" }, "Copy"));
  }
  const block = fragment.firstElementChild ?? element("p", {});
  if (!block.hasAttribute("dir")) block.setAttribute("dir", "auto");
  return block;
}

/**
 * Chromium takes minutes to lay out one letter with a great many accents, and no language needs more than a few. So
 * each further 30 get a dotted circle to stand on.
 * @param {string} text
 * @returns {string}
 */
function withoutPiles(text) {
  return text.replace(/[\p{Mark}\p{Format}\p{Emoji_Modifier}]{30}/gu, "$& \u25cc");
}

/**
 * The first one or two marks of a closing fence would count as a line of the code until the third arrives.
 * @param {string} text
 * @returns {string}
 */
function withoutHalfFence(text) {
  const lastLine = text.lastIndexOf("\n") + 1;
  return /^\s*(`{0,2}|~{1,2})$/.test(text.slice(lastLine)) ? text.slice(0, lastLine) : text;
}

/**
 * @param {number} milliseconds
 * @returns {Promise<void>}
 */
function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
