// Turns Markdown into HTML, block by block. Raw HTML stays text, and a picture becomes a link to it.

import highlighter from "../../vendor/highlight.js/highlight.min.js";
import MarkdownIt from "../../vendor/markdown-it/markdown-it.esm.min.mjs";
import { literals } from "./literals.js";
import { maths } from "./maths.js";
import { memoized } from "./memoized.js";

/** @typedef {(tokens: any[], index: number) => string} Rule Gives the HTML of one of markdown-it's tokens. */

// With more than these, sanitizing and layout would hold up the page. A pair of tags counts as two.
const MAX_BLOCKS = 3000;
const MAX_TAGS_IN_BLOCK = 20_000;
const MAX_TAGS = 100_000;
/** The time to lay out a paragraph of Thai, Arabic or mixed directions grows with the square of its length. */
const MAX_NON_ASCII_IN_PARAGRAPH = 8000;
/** Longer code is shown without colours. */
const MAX_HIGHLIGHTED_CHARACTERS = 30_000;

const markdown = new MarkdownIt({ html: false, breaks: true, linkify: true }).use(maths).use(literals);
const { escapeHtml } = markdown.utils;
// A line such as `[1]: https://…` would vanish as a definition, where a model means a list of sources.
markdown.disable("reference");
// File names such as main.py look like domains.
markdown.linkify.set({ fuzzyLink: false, fuzzyEmail: false });
markdown.validateLink = (/** @type {string} */ url) => /^(https?:\/\/|mailto:)/i.test(url);

const highlight = memoized((language, code) => highlighter.highlight(code, { language, ignoreIllegals: true }).value);

/** @type {Rule} */
function codeBlock(tokens, index) {
  const code = tokens[index].content.replace(/\n$/, "");
  const [language] = tokens[index].info.trim().split(/\s/);
  const isColoured = highlighter.getLanguage(language) && code.length <= MAX_HIGHLIGHTED_CHARACTERS;
  const bar = `<div class="code-bar"><span>${escapeHtml(language)}</span></div>`;
  const body = isColoured ? highlight(language, code) : escapeHtml(code);
  return `<div class="code" dir="ltr">${bar}<pre><code>${body}</code></pre></div>`;
}

/** @type {Rule} */
function pictureLink(tokens, index) {
  const url = escapeHtml(tokens[index].attrGet("src"));
  return `<a href="${url}">${escapeHtml(tokens[index].content) || url}</a>`;
}

/** @type {Rule} */
function cell(tokens, index) {
  // The alignment comes as a style, which the page's policy refuses.
  const alignment = tokens[index].attrGet("style")?.replace("text-align:", "");
  return `<${tokens[index].tag}${alignment ? ` class="align-${alignment}"` : ""}>`;
}

Object.assign(markdown.renderer.rules, {
  fence: codeBlock,
  code_block: codeBlock,
  image: pictureLink,
  th_open: cell,
  td_open: cell,
});

/**
 * @param {string} text
 * @returns {string[] | null} One element for each block, or `null` if they would be too much for the page.
 */
export function toBlocks(text) {
  const tokens = markdown.parse(text, {});
  if (tokens.some((token) => countNonAscii(token) > MAX_NON_ASCII_IN_PARAGRAPH)) return null;
  const blocks = [];
  let [start, tags] = [0, 0];
  for (const [index, token] of tokens.entries()) {
    // The page's own title is its only first-level heading.
    if (/^h[1-5]$/.test(token.tag)) token.tag = `h${Number(token.tag[1]) + 1}`;
    if (token.level > 0 || token.nesting > 0) continue;
    const html = markdown.renderer.render(tokens.slice(start, index + 1), markdown.options, {});
    const tagsInBlock = html.split("<").length - 1;
    tags += tagsInBlock;
    if (tagsInBlock > MAX_TAGS_IN_BLOCK || tags > MAX_TAGS || blocks.length === MAX_BLOCKS) return null;
    blocks.push(html);
    start = index + 1;
  }
  return blocks;
}

/**
 * @param {any} token A paragraph's text is in its children, where entities have become characters.
 * @returns {number}
 */
function countNonAscii(token) {
  const text = (token.children ?? [token]).map((/** @type {any} */ part) => part.content).join("");
  return text.replace(/\p{ASCII}+/gu, "").length;
}
