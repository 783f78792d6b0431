// The conversation: sends it to /v1/chat/completions and shows the reply as it streams.

const $ = (id) => document.getElementById(id);
let messages = [];
/** Stops the reply that is streaming, if there is one. */
let running = null;
const attachments = new Attachments($("attachments"));

function notify(text) {
  $("notice").textContent = text;
  $("notice").hidden = !text;
}

/** Paths are relative, so that the page works behind a proxy's prefix. */
async function call(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (response.status === 401) throw new Error("This server needs its API key. Enter it under Settings.");
  throw new Error(error?.message ?? `The server answered ${response.status}.`);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

/** One reply on the page. It redraws at most once a frame, however fast tokens come. */
class Reply {
  node = $("reply").content.firstElementChild.cloneNode(true);
  content = "";
  reasoning = "";
  tokens = 0;
  speed = 0;
  ending = "";

  add({ choices: [choice], usage, timings }) {
    const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
    this.content += content;
    this.reasoning += reasoning;
    if (content || reasoning) {
      // A chunk is about a token. The server's own figures come last.
      this.first ??= performance.now();
      this.speed = (this.tokens++ * 1000) / Math.max(performance.now() - this.first, 1);
    }
    if (usage) [this.tokens, this.speed] = [usage.completion_tokens, timings.predicted_per_second];
    if (choice?.finish_reason === "length") this.ending = "reached the length limit";
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = 0;
    const scroller = $("scroller");
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
    const part = (selector) => this.node.querySelector(selector);
    part("details").hidden = !this.reasoning;
    showMarkdown(part(".reasoning"), this.reasoning);
    showMarkdown(part(".answer"), this.content);
    const figures = [this.tokens && `${this.tokens} tokens`, this.speed && `${this.speed.toFixed(1)} tok/s`, this.ending];
    part(".figures").textContent = figures.filter(Boolean).join(" · ") || "Reading…";
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  }
}

function requestBody(history) {
  const [system, temperature] = [$("system").value.trim(), $("temperature").value];
  return JSON.stringify({
    messages: system ? [{ role: "system", content: system }, ...history] : history,
    temperature: temperature === "" ? null : Number(temperature),
    stream: true,
    stream_options: { include_usage: true },
  });
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("turns").ariaBusy = Boolean(running);
}

function setInput(text) {
  $("input").value = text;
  fitInput();
}

function fitInput() {
  $("input").style.height = "auto";
  $("input").style.height = `${$("input").scrollHeight}px`;
}

async function send(text) {
  const [history, reply] = [messages, new Reply()];
  const { pictures } = attachments;
  const question = element("article", [...pictures.map(thumbnail), text], { className: "user", dir: "auto" });
  history.push(userMessage(text, pictures));
  $("turns").append(question, reply.node);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  notify("");
  setInput("");
  attachments.set([]);
  setRunning(new AbortController());
  try {
    const options = { method: "POST", body: requestBody(history), signal: running.signal };
    for await (const chunk of chunks(await call("v1/chat/completions", options))) reply.add(chunk);
  } catch (error) {
    reply.ending = running.signal.aborted ? "stopped" : "failed";
    if (!running.signal.aborted) notify(error.message);
  }
  setRunning(null);
  if (reply.tokens) {
    history.push({ role: "assistant", content: reply.content, reasoning_content: reply.reasoning || null });
    reply.draw();
  } else if (history === messages) {
    // Nothing came of it, so the message goes back to be sent again.
    history.pop();
    question.remove();
    reply.node.remove();
    setInput([text, $("input").value].filter(Boolean).join("\n"));
    attachments.set([...pictures, ...attachments.pictures]);
  }
}

async function attach(files) {
  try {
    if ($("attach").hidden) throw new Error("This model reads only text.");
    notify("");
    await attachments.addFiles(files);
  } catch (error) {
    notify(error.message);
  }
  $("input").focus();
}

async function showModel() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    $("model").textContent = model.id;
    $("attach").hidden = !model.input_modalities.includes("image");
    notify("");
  } catch (error) {
    notify(error.message);
  }
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!running && ($("input").value.trim() || attachments.pictures.length)) send($("input").value);
  $("input").focus();
};
$("input").oninput = fitInput;
$("input").onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  // Enter also confirms a word in an input method.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  // Choosing the same file again must count as a change.
  $("files").value = "";
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // A spreadsheet or a word processor offers a picture of what was copied, beside its text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
$("stop").onclick = () => {
  running?.abort();
  $("input").focus();
};
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("turns").replaceChildren();
  notify("");
  $("input").focus();
};
$("open-settings").onclick = () => $("settings").showModal();
$("settings").onclose = showModel;
showModel();
