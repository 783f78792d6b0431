// A chat is a tree of exchanges. Editing a question or regenerating a reply adds a branch, so nothing is overwritten.

import { newId } from "./dom.js";
import { ENDINGS, isRejected } from "./endings.js";

/**
 * @typedef {import("./pictures.js").Picture} Picture
 * @typedef {{parent: string | null, question: string, pictures: Picture[]}} Question
 * @typedef {Question & ReturnType<typeof blankReply>} Exchange A question and its reply.
 *
 * @typedef {object} StoredChat
 * @property {number} format
 * @property {string} id
 * @property {number} revision Counts the saves, so that a tab can tell that another has saved since.
 * @property {number} updated
 * @property {string | null} leaf The last exchange of the branch that is shown.
 * @property {Exchange[]} exchanges Each comes after its parent.
 */

/** The version of `StoredChat`. A record of another version is left as it is. */
const FORMAT = 1;
const TITLE_LENGTH = 80;

function blankReply() {
  return {
    id: newId(),
    model: "",
    /** How many of the first exchanges were left out of the prompt, to make it fit. */
    dropped: 0,
    reasoning: "",
    answer: "",
    ending: /** @type {import("./endings.js").Ending} */ ("unfinished"),
    /** The server's explanation of a failure. */
    detail: "",
    tokens: 0,
    tokensPerSecond: 0,
  };
}

/** It sends `progress` as a reply grows, and `change` for anything else. */
export class Chat extends EventTarget {
  id = newId();
  revision = 0;
  updated = 0;
  /** @type {string | null} */
  leaf = null;
  /** @type {Exchange[]} */
  exchanges = [];
  /** @type {{exchange: Exchange, controller: AbortController, awaitsModel: boolean} | null} */
  running = null;

  /** @returns {string} */
  get title() {
    const [first] = this.branch();
    return first?.question.trim().slice(0, TITLE_LENGTH) || first?.pictures[0]?.name || "New chat";
  }

  /**
   * The exchanges from the first to `last`.
   * @param {string | null} last
   * @returns {Exchange[]}
   */
  branch(last = this.leaf) {
    const branch = [];
    let wanted = last;
    for (const exchange of this.exchanges.toReversed()) {
      if (exchange.id !== wanted) continue;
      branch.push(exchange);
      wanted = exchange.parent;
    }
    return branch.reverse();
  }

  /**
   * The part of a branch that can go into a prompt.
   * @param {string | null} last
   * @returns {Exchange[]}
   */
  history(last = this.leaf) {
    return this.branch(last).filter((exchange) => !isRejected(exchange));
  }

  /**
   * An exchange and its alternatives, oldest first.
   * @param {Exchange} exchange
   * @returns {Exchange[]}
   */
  versions({ parent }) {
    return this.exchanges.filter((other) => other.parent === parent);
  }

  /**
   * Shows the newest branch that goes through an exchange.
   * @param {Exchange} version
   */
  switchTo(version) {
    const descendants = new Set([version.id]);
    for (const { id, parent } of this.exchanges) {
      if (parent && descendants.has(parent)) descendants.add(id);
    }
    this.leaf = [...descendants].at(-1) ?? null;
    this.emit("change");
  }

  /**
   * @param {Question} question
   * @returns {Exchange}
   */
  add({ parent, question, pictures }) {
    // An attempt that gave nothing is not worth keeping as a version beside its retry.
    const last = this.exchanges.at(-1);
    if (last?.parent === parent && last.question === question && !last.answer && !last.reasoning) this.exchanges.pop();
    const exchange = { parent, question, pictures, ...blankReply() };
    this.exchanges.push(exchange);
    this.leaf = exchange.id;
    this.updated = Date.now();
    return exchange;
  }

  stop() {
    this.running?.controller.abort();
  }

  /** @param {"change" | "progress"} type */
  emit(type) {
    this.dispatchEvent(new Event(type));
  }

  /** @returns {StoredChat} */
  toStored() {
    const { id, revision, updated, leaf, exchanges } = this;
    return { format: FORMAT, id, revision, updated, leaf, exchanges };
  }

  /** @param {StoredChat} stored */
  restore({ id, revision, updated, leaf, exchanges }) {
    Object.assign(this, { id, revision, updated, leaf, exchanges });
  }
}

/**
 * Whether a record from the browser's storage is a whole chat, in the format that this page writes.
 * @param {any} record
 * @returns {record is StoredChat}
 */
export function isStoredChat(record) {
  if (record?.format !== FORMAT || !hasFields(record, { id: "", revision: 0, updated: 0, leaf: "" })) return false;
  if (!Array.isArray(record.exchanges)) return false;
  const fields = { question: "", ...blankReply() };
  const earlier = new Set([null]);
  for (const exchange of record.exchanges) {
    const isWhole = hasFields(exchange, fields) && Object.hasOwn(ENDINGS, exchange.ending) && arePictures(exchange.pictures);
    if (!isWhole || !earlier.has(exchange.parent)) return false;
    earlier.add(exchange.id);
  }
  return earlier.has(record.leaf);
}

/**
 * @param {unknown} pictures
 * @returns {pictures is Picture[]}
 */
export function arePictures(pictures) {
  return Array.isArray(pictures) && pictures.every((picture) => hasFields(picture, { id: "", name: "" }));
}

/**
 * @param {any} value
 * @param {object} example
 * @returns {boolean}
 */
function hasFields(value, example) {
  return Object.entries(example).every(([name, field]) => typeof value?.[name] === typeof field);
}
