// The calls to the server. Their paths are relative, so that the page works under a proxy's prefix.

import { settings } from "./settings.js";

/**
 * @typedef {object} Model An entry of `/v1/models`.
 * @property {string} id
 * @property {string[]} capabilities
 * @property {boolean} loaded
 * @property {number | null} max_model_len
 *
 * @typedef {object} Chunk An event of a streamed chat completion.
 * @property {Choice[]} choices
 * @property {{completion_tokens: number, total_tokens: number}} [usage]
 * @property {{predicted_per_second: number | null}} [timings]
 *
 * @typedef {object} Choice
 * @property {{content?: string, reasoning_content?: string}} delta
 * @property {string | null} finish_reason
 * @property {string} [stop_reason]
 */

/** Why a call failed. Its message is the server's own explanation, if that adds anything. */
export class Failure extends Error {
  /**
   * @param {import("./endings.js").Ending} ending
   * @param {string} [detail]
   */
  constructor(ending, detail) {
    super(detail);
    this.ending = ending;
  }

  /**
   * @param {unknown} error
   * @returns {Failure}
   */
  static from(error) {
    return error instanceof Failure ? error : new Failure("failed", String(error));
  }
}

/** @returns {Promise<Model[]>} */
export async function listModels() {
  const response = await call("v1/models", {});
  return (await response.json()).data;
}

/**
 * Resolves when the headers come, which is after the server has loaded the model.
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {Promise<AsyncGenerator<Chunk>>}
 */
export async function streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  return chunks(await call("v1/chat/completions", { method: "POST", body, signal }));
}

/**
 * @param {string} path
 * @param {RequestInit} options
 * @returns {Promise<Response>}
 */
async function call(path, options) {
  const { key } = settings;
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Failure("unreachable");
  });
  if (response.ok) return response;

  // A proxy's error has no JSON.
  const { error } = await response.json().catch(() => ({}));
  const { status } = response;
  if (status === 401) throw new Failure(key ? "wrong-key" : "no-key");
  if (status === 413 || error?.code === "context_length_exceeded") throw new Failure("overflow");
  if (error?.code === "model_not_found") throw new Failure("unknown-model");
  throw new Failure(status === 400 ? "refused" : "failed", error?.message ?? `It answered with status ${status}.`);
}

/**
 * @param {Response} response
 * @returns {AsyncGenerator<Chunk>}
 */
async function* chunks(response) {
  const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value } = await reader.read().catch(() => ({ value: undefined }));
    if (value === undefined) throw new Failure("disconnected");
    const lines = (unread + value).split("\n");
    unread = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Failure("failed", chunk.error.message);
      yield chunk;
    }
  }
}
