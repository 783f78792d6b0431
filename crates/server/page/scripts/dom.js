// Small helpers for finding and building nodes, and for telling the user things.

/**
 * The first node that matches a selector. It must exist.
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} selector
 * @param {ParentNode} [within]
 * @returns {T}
 */
export function $(selector, within = document) {
  return /** @type {T} */ (within.querySelector(selector));
}

/**
 * A new element. Strings among its children become text nodes, never markup.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/**
 * Shows a sentence in a node, or hides the node if there is none.
 * @param {HTMLElement} node
 * @param {string} sentence
 */
export function say(node, sentence) {
  node.textContent = sentence;
  node.hidden = !sentence;
}

/**
 * Tells a screen reader of something that the eye would see anyway.
 * @param {string} sentence
 */
export function announce(sentence) {
  $("#spoken").textContent = sentence;
}

/**
 * Asks whether to delete something. Unlike `window.confirm`, it does not pause a reply.
 * @param {string} question
 * @returns {Promise<boolean>}
 */
export function confirmDeletion(question) {
  /** @type {HTMLDialogElement} */
  const dialog = $("#confirm");
  $("#confirm-question").textContent = question;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "delete");
  });
}

/**
 * `crypto.randomUUID` exists only in a secure context, and a server on the local network is none.
 * @returns {string}
 */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}
