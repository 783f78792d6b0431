// Runs the conversion to HTML in a worker. Some texts take a parser or a highlighter minutes, and only a worker can be
// stopped.

const TIME_LIMIT_MS = 4000;

// The content security policy lets a script be started only through a policy of this name.
const policy = globalThis.trustedTypes?.createPolicy("markdown-worker", {
  createScriptURL: () => new URL("worker.js", import.meta.url).href,
});

/** @type {Promise<Worker | null> | undefined} */
let started;
/**
 * One text is converted at a time, so that the time limit stops the one that is at fault.
 * @type {Promise<unknown>}
 */
let queue = Promise.resolve();

/**
 * @param {string} text
 * @returns {Promise<string[] | null>} The HTML of each block, or `null` if the text can't be formatted.
 */
export async function render(text) {
  started ??= start();
  if (!text) return [];
  const blocks = queue.then(() => convert(text));
  queue = blocks;
  return blocks;
}

/**
 * @param {string} text
 * @returns {Promise<string[] | null>}
 */
async function convert(text) {
  started ??= start();
  const worker = await started;
  return new Promise((resolve) => {
    const giveUp = () => {
      worker?.terminate();
      started = undefined;
      resolve(null);
    };
    if (!worker) return giveUp();
    const timer = setTimeout(giveUp, TIME_LIMIT_MS);
    worker.onmessage = ({ data }) => {
      clearTimeout(timer);
      resolve(data);
    };
    worker.postMessage(text);
  });
}

/**
 * Waits for the worker to load its libraries, so that a slow network does not count against the time limit.
 * @returns {Promise<Worker | null>}
 */
function start() {
  const worker = new Worker(policy?.createScriptURL("") ?? new URL("worker.js", import.meta.url));
  return new Promise((resolve) => {
    worker.onmessage = () => resolve(worker);
    worker.onerror = () => resolve(null);
  });
}
