// Puts a question to the model, and fills in the exchange as the reply streams.

import { Failure, streamChat } from "./api.js";
import { announce } from "./dom.js";
import { explain, isRejected } from "./endings.js";
import { chosenModel, describeModel, refreshModels } from "./models.js";
import { pictureUrl } from "./pictures.js";
import { settings } from "./settings.js";

/**
 * @typedef {import("./chat.js").Chat} Chat
 * @typedef {import("./chat.js").Exchange} Exchange
 * @typedef {NonNullable<Chat["running"]>} Running
 *
 * @typedef {object} Options
 * @property {Exchange} [replaces] The exchange that this is another version of.
 * @property {boolean} [dropsTurns] Whether to leave out old turns until the prompt fits.
 */

/**
 * A failure becomes the exchange's ending, so this never throws.
 * @param {Chat} chat
 * @param {import("./chat.js").Question} question
 * @param {Options} [options]
 */
export async function ask(chat, question, options = {}) {
  if (chat.running) return;
  const exchange = chat.add(question);
  const running = { exchange, controller: new AbortController(), awaitsModel: false };
  chat.running = running;
  chat.emit("change");
  announce("The model is replying.");
  try {
    await receive(chat, running, await start(chat, running, options));
  } catch (error) {
    const failure = running.controller.signal.aborted ? new Failure("stopped") : Failure.from(error);
    exchange.ending = failure.ending;
    exchange.detail = failure.message;
  }
  chat.running = null;
  chat.emit("change");
  announce(explain(exchange.ending, exchange.detail) || `The reply is ${exchange.ending}.`);
  if (exchange.ending === "unknown-model") refreshModels();
}

/**
 * Sends the request, and returns the reply's stream.
 * @param {Chat} chat
 * @param {Running} running
 * @param {Options} options
 * @returns {ReturnType<typeof streamChat>}
 */
async function start(chat, running, { replaces, dropsTurns }) {
  const { exchange, controller } = running;
  const model = await chosenModel();
  exchange.model = model.id;
  running.awaitsModel = !model.loaded;
  chat.emit("progress");

  // Turns that were dropped stay dropped, unless another model answers, which may have room for them.
  const history = chat.history(exchange.parent);
  const previous = replaces && !isRejected(replaces) ? replaces : history.at(-1);
  exchange.dropped = previous?.model === model.id ? previous.dropped : 0;

  for (;;) {
    // Half goes at a time, which leaves room for the reply and for the next few turns.
    if (dropsTurns) exchange.dropped += Math.ceil((history.length - exchange.dropped) / 2);
    const messages = await toMessages([...history.slice(exchange.dropped), exchange]);
    try {
      return await streamChat({ model: model.id, messages, temperature: settings.temperature }, controller.signal);
    } catch (error) {
      const overflows = Failure.from(error).ending === "overflow";
      if (overflows && exchange.dropped >= history.length) throw new Failure("too-long");
      if (!overflows || !dropsTurns) throw error;
    }
  }
}

/**
 * @param {Chat} chat
 * @param {Running} running
 * @param {AsyncGenerator<import("./api.js").Chunk>} chunks
 */
async function receive(chat, running, chunks) {
  const { exchange } = running;
  // The model is loaded by now, so the list has its true capabilities.
  if (running.awaitsModel) refreshModels();
  running.awaitsModel = false;
  let [firstTokenAt, totalTokens] = [0, 0];
  /** @type {import("./api.js").Choice | undefined} */
  let lastChoice;
  for await (const { choices, usage, timings } of chunks) {
    const { content = "", reasoning_content: reasoning = "" } = choices[0]?.delta ?? {};
    exchange.answer += content;
    exchange.reasoning += reasoning;
    if (content || reasoning) {
      // A chunk is about a token. The server's own figures come last.
      firstTokenAt ||= performance.now();
      exchange.tokensPerSecond = (exchange.tokens * 1000) / Math.max(performance.now() - firstTokenAt, 1);
      exchange.tokens += 1;
    }
    if (usage) {
      totalTokens = usage.total_tokens;
      exchange.tokens = usage.completion_tokens;
      exchange.tokensPerSecond = timings?.predicted_per_second ?? 0;
    }
    lastChoice = choices[0] ?? lastChoice;
    chat.emit("progress");
  }
  exchange.ending = await endingOf(lastChoice, exchange.model, totalTokens);
}

/**
 * The server gives the reason "length" for a loop, for a full context and for its own limit.
 * @param {import("./api.js").Choice | undefined} lastChoice
 * @param {string} model
 * @param {number} totalTokens
 * @returns {Promise<import("./endings.js").Ending>}
 */
async function endingOf(lastChoice, model, totalTokens) {
  if (lastChoice?.finish_reason !== "length") return "done";
  if (lastChoice.stop_reason === "loop") return "loop";
  await refreshModels();
  const context = describeModel(model)?.max_model_len;
  return context && totalTokens >= context ? "full" : "limit";
}

/**
 * @param {Exchange[]} exchanges
 * @returns {Promise<object[]>}
 */
async function toMessages(exchanges) {
  const messages = [];
  if (settings.system.trim()) messages.push({ role: "system", content: settings.system });
  for (const exchange of exchanges) {
    const { answer, reasoning } = exchange;
    messages.push({ role: "user", content: await toContent(exchange) });
    if (answer) messages.push({ role: "assistant", content: answer, reasoning_content: reasoning || undefined });
  }
  return messages;
}

/**
 * @param {Exchange} exchange
 * @returns {Promise<string | object[]>}
 */
async function toContent({ question, pictures }) {
  if (!pictures.length) return question;
  const parts = [];
  for (const picture of pictures) {
    const url = await pictureUrl(picture);
    // The browser's storage may have had no room for it.
    parts.push(url ? { type: "image_url", image_url: { url } } : { type: "text", text: "[picture left out]" });
  }
  return question.trim() ? [...parts, { type: "text", text: question }] : parts;
}
