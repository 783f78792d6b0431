// The half of `ollama_clients.py` that uses the JavaScript client.

import assert from "node:assert/strict";
import { Ollama } from "ollama";

const [host, model, embedder, seeing, picture, expected] = process.argv.slice(2);
const client = new Ollama({ host });
const messages = [{ role: "user", content: "Name three rivers in Europe." }];
const options = { temperature: 0, num_predict: 24 };

assert.equal((await client.chat({ model, messages, options })).message.content, expected);
let streamed = "";
for await (const part of await client.generate({ model, prompt: messages[0].content, options, stream: true })) {
  streamed += part.response;
}
assert.equal(streamed, expected);

const parameters = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const { message } = await client.chat({
  model,
  messages: [{ role: "user", content: "What is the weather in Paris?" }],
  tools: [{ type: "function", function: { name: "weather", description: "Gives the weather in a city.", parameters } }],
  options: { temperature: 0 },
});
assert.deepEqual(message.tool_calls[0].function.arguments, { city: "Paris" });

const question = { role: "user", content: "Describe this.", images: [picture] };
assert.ok((await client.chat({ model: seeing, messages: [question], options })).message.content);
assert.equal((await client.embed({ model: embedder, input: "a" })).embeddings.length, 1);
assert.equal((await client.list()).models.length, 3);
assert.ok((await client.show({ model })).capabilities.includes("tools"));
assert.equal((await client.generate({ model, prompt: "", keep_alive: 0 })).done_reason, "unload");
assert.ok((await client.ps()).models.every((loaded) => loaded.name !== model));
assert.match((await client.version()).version, /^\d+\.\d+\.\d+$/);
await assert.rejects(client.chat({ model: "absent", messages }), { status_code: 404 });
