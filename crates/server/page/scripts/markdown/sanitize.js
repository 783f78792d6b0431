// The only place where a string becomes nodes. What is allowed here can neither run nor load anything, whatever the
// libraries before it let through.

import "../../vendor/dompurify/purify.min.js";

const HTML_TAGS = "a blockquote br code div em h2 h3 h4 h5 h6 hr li ol p pre s span strong table tbody td th thead tr ul";
const MATHML_TAGS = `math menclose mfrac mi mmultiscripts mn mo mover mpadded mphantom mprescripts mroot mrow mspace msqrt
  mstyle msub msubsup msup mtable mtd mtext mtr munder munderover`;
const ATTRIBUTES = `class data-style dir href start accent accentunder columnalign depth display displaystyle fence form
  height largeop linebreak linethickness lspace mathsize mathvariant maxsize minsize movablelimits notation rspace
  scriptlevel separator stretchy symmetric voffset width`;

const CONFIG = {
  ALLOWED_TAGS: `${HTML_TAGS} ${MATHML_TAGS}`.split(/\s+/),
  ALLOWED_ATTR: ATTRIBUTES.split(/\s+/),
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  ADD_URI_SAFE_ATTR: ["data-style"],
  RETURN_DOM_FRAGMENT: true,
};

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
/** The rules and gaps of a formula's boxes and tables. With no brackets, a value can't name a URL. */
const SAFE_STYLE = /^((?:border|padding)(?:-top|-right|-bottom|-left)?):([a-z\d. ]+)$/;

/**
 * @param {string} html
 * @returns {DocumentFragment}
 */
export function sanitize(html) {
  /** @type {DocumentFragment} */
  const fragment = DOMPurify.sanitize(html, CONFIG);
  for (const node of fragment.querySelectorAll("[href]")) secureLink(node);
  for (const node of fragment.querySelectorAll("[data-style]")) applyStyles(/** @type {MathMLElement} */ (node));
  return fragment;
}

/**
 * A link shows where it leads, opens in a tab of its own, and tells its target nothing of this page.
 * @param {Element} node
 */
function secureLink(node) {
  if (node instanceof HTMLAnchorElement && SAFE_LINK.test(node.getAttribute("href") ?? "")) {
    Object.assign(node, { title: node.href, target: "_blank", rel: "noopener noreferrer" });
  } else {
    node.removeAttribute("href");
  }
}

/** @param {MathMLElement} node */
function applyStyles(node) {
  for (const declaration of node.dataset.style?.split(";") ?? []) {
    const [, property, value] = declaration.match(SAFE_STYLE) ?? [];
    if (property) node.style.setProperty(property, value);
  }
}
