// The notices above the message box. Each topic has at most one, so that one going away does not hide another.

import { $, say } from "./dom.js";

/** @type {Map<string, string>} */
const sentences = new Map();

/**
 * @param {"server" | "storage" | "picture"} topic
 * @param {string} sentence An empty one removes the topic's notice.
 */
export function notify(topic, sentence) {
  if ((sentences.get(topic) ?? "") === sentence) return;
  sentences.set(topic, sentence);
  say($("#notice"), [...sentences.values()].filter(Boolean).join("\n"));
}
