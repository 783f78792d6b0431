// A markdown-it plugin that finds TeX between the delimiters that models use, and has Temml turn it into MathML.

import { memoized } from "./memoized.js";

/** A longer or deeper formula is shown as its source. Browsers can take very long to lay out deep MathML. */
const [MAX_CHARACTERS, MAX_DEPTH] = [4000, 40];

/** Tried in order. The first group of each is the TeX. */
const INLINE = [
  { kind: "display", pattern: /^\$\$([^`]+?)\$\$/ },
  { kind: "inline", pattern: /^\\\(([^`]+?)\\\)/ },
  // `\[1\]` is only an escaped bracket.
  { kind: "display", pattern: /^\\\[(?![\w-]+\\\])([^`]+?)\\\]/ },
  // Prices and shell variables are not maths: in `$5 and $10` or `$HOME/$USER`, the second sign starts a word.
  { kind: "inline", pattern: /^\$(?!\s)((?:[^$`\\\n]|\\.)+)(?<!\s)\$(?!\w)/ },
  // With spaces inside the signs, as in `5 $ and 10 $`, it must be one letter or look like TeX.
  { kind: "inline", pattern: /^\$ ([a-z]|(?=[^$]*[\\^_=])[^$`\n]+) \$(?!\w)/i },
];
const BLOCK_CLOSERS = new Map([["$$", "$$"], ["\\[", "\\]"]]);

/** @param {any} markdown */
export function maths(markdown) {
  markdown.inline.ruler.before("escape", "maths", inlineFormula);
  markdown.block.ruler.before("fence", "maths", blockFormula, { alt: ["paragraph", "blockquote", "list"] });

  /** @type {import("./convert.js").Rule} */
  markdown.renderer.rules.maths = (tokens, index) => {
    const { info: kind, content: tex, markup: source, block } = tokens[index];
    const html = toMathMl(kind, tex) || `<span class="tex">${markdown.utils.escapeHtml(source)}</span>`;
    const tag = block ? "div" : "span";
    return kind === "display" ? `<${tag} class="formula" dir="ltr">${html}</${tag}>` : html;
  };
}

/** It gives an empty string for a formula that can't be shown. */
const toMathMl = memoized((kind, tex) => {
  try {
    // `trust: false` turns off the commands that link, load, or set classes and styles.
    const options = { displayMode: kind === "display", throwOnError: true, trust: false, maxSize: [10, 100] };
    const html = temml.renderToString(tex, options);
    // The page's policy refuses style attributes, so the sanitizer applies the few styles that matter.
    return depthOf(html) > MAX_DEPTH ? "" : html.replaceAll(' style="', ' data-style="');
  } catch {
    return "";
  }
});

/**
 * @param {string} html Temml closes every element that it opens.
 * @returns {number}
 */
function depthOf(html) {
  let [depth, deepest] = [0, 0];
  for (const [tag] of html.matchAll(/<\/?/g)) {
    depth += tag === "<" ? 1 : -1;
    deepest = Math.max(deepest, depth);
  }
  return deepest;
}

/**
 * @param {any} state
 * @param {boolean} isLookingAhead
 * @returns {boolean}
 */
function inlineFormula(state, isLookingAhead) {
  const { src, pos, posMax } = state;
  if (src[pos] !== "$" && src[pos] !== "\\") return false;
  // As in `US$5` or `5$`.
  if (src[pos] === "$" && /[a-z\d]/i.test(src[pos - 1] ?? "")) return false;
  const rest = src.slice(pos, Math.min(posMax, pos + MAX_CHARACTERS));
  for (const { kind, pattern } of INLINE) {
    const match = rest.match(pattern);
    if (!match) continue;
    if (!isLookingAhead) Object.assign(state.push("maths", "", 0), { info: kind, content: match[1], markup: match[0] });
    state.pos += match[0].length;
    return true;
  }
  return false;
}

/**
 * A formula on lines of its own. It is found before other blocks, since a line of it may look like a list or a heading.
 * @param {any} state
 * @param {number} firstLine
 * @param {number} endLine
 * @param {boolean} isLookingAhead
 * @returns {boolean}
 */
function blockFormula(state, firstLine, endLine, isLookingAhead) {
  /** @type {(line: number) => string} */
  const textOf = (line) => state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]).trimEnd();
  const closer = BLOCK_CLOSERS.get(textOf(firstLine).slice(0, 2));
  if (!closer) return false;

  let source = "";
  for (let line = firstLine; line < endLine && !state.isEmpty(line) && source.length < MAX_CHARACTERS; line++) {
    source += `${textOf(line)}\n`;
    const end = source.indexOf(closer, 2);
    if (end < 0) continue;
    // Text after the formula makes it part of a paragraph.
    if (source.slice(end) !== `${closer}\n` || end > MAX_CHARACTERS) return false;
    if (isLookingAhead) return true;
    Object.assign(state.push("maths", "", 0), { info: "display", content: source.slice(2, end), markup: source.trimEnd() });
    state.line = line + 1;
    return true;
  }
  return false;
}
