// The ways in which a reply can end: what the page says of each, and what it offers to do about it.

/**
 * @typedef {"retry" | "settings" | "drop" | "restart" | "edit"} Remedy
 * @typedef {keyof typeof ENDINGS} Ending
 * @typedef {{sentence: string, remedies: Remedy[]}} Explanation
 */

/** @satisfies {Record<string, Explanation>} */
export const ENDINGS = {
  done: { sentence: "", remedies: [] },
  stopped: { sentence: "", remedies: [] },
  unfinished: {
    sentence: "This reply is unfinished. Its page was closed, or another tab is still writing it.",
    remedies: ["retry"],
  },
  loop: { sentence: "The model kept repeating itself, so the server ended the reply.", remedies: ["retry"] },
  limit: { sentence: "The reply reached the server's limit on its length.", remedies: [] },
  full: { sentence: "The reply was cut off, because the model's context is full.", remedies: ["drop", "restart"] },
  overflow: { sentence: "This chat no longer fits in the model's context.", remedies: ["drop", "restart"] },
  "too-long": {
    sentence: "This message is too long for the model, even without any earlier turns.",
    remedies: ["edit", "retry"],
  },
  refused: { sentence: "The server refused this message.", remedies: ["edit", "retry"] },
  "no-key": { sentence: "This server needs an API key. Enter it under Settings.", remedies: ["settings", "retry"] },
  "wrong-key": { sentence: "The server refused the API key. Correct it under Settings.", remedies: ["settings", "retry"] },
  "no-models": {
    sentence: "This server has no model that can chat. Download one with “celer pull”, or name one with “celer serve -m”.",
    remedies: ["retry"],
  },
  "unknown-model": { sentence: "The server no longer has this model. Choose another, and retry.", remedies: ["retry"] },
  unreachable: { sentence: "The server can't be reached. It may have been stopped.", remedies: ["retry"] },
  disconnected: {
    sentence: "The connection to the server was lost before the reply ended. The server may have been stopped.",
    remedies: ["retry"],
  },
  failed: { sentence: "The server could not answer.", remedies: ["retry"] },
};

/**
 * Whether the server turned the question down for what it holds. Sent again, it would make every later one fail too.
 * @param {{ending: Ending}} exchange
 * @returns {boolean}
 */
export function isRejected({ ending }) {
  return ending === "overflow" || ending === "too-long" || ending === "refused";
}

/**
 * @param {Ending} ending
 * @param {string} detail The server's own words, if any.
 * @returns {string}
 */
export function explain(ending, detail) {
  return [ENDINGS[ending].sentence, detail].filter(Boolean).join("\n");
}
