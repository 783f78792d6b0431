// Turns a model's Markdown into DOM nodes. Its text only ever becomes text nodes, and nothing is fetched.

const FENCE = /^\s*(`{3,}|~{3,})\s*([^`\s]*)[^`]*$/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*([-*_])(\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
// Deeper quotes and lists are shown as plain text.
const DEEPEST = 12;

const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]#|<>-])/,
    /(?<ticks>`{1,3})(?<code>.+?)\k<ticks>/,
    /\*\*(?<strong>\S.*?)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.*?[^\s*_])??)\k<mark>(?![\w*])/,
    /~~(?<del>.+?)~~/,
    /!?\[(?<label>[^[\]\n]+)\]\((?<url>(?:https?:\/\/|mailto:)[^\s)]+)\)/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const { 0: whole, index, groups } of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, index), span(groups));
    end = index + whole.length;
  }
  return [...nodes, text.slice(end)];
}

function span(groups) {
  if (groups.escaped) return groups.escaped;
  if (groups.code) return element("code", [groups.code]);
  if (groups.url) return element("a", spans(groups.label), { href: groups.url, target: "_blank", rel: "noreferrer" });
  const tag = ["strong", "em", "del"].find((name) => groups[name]);
  return element(tag, spans(groups[tag]));
}

/** Removes and returns the first lines, for as long as they pass the test. */
function take(lines, test) {
  const end = lines.findIndex((line, index) => !test(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function codeBlock(lines) {
  const [, fence, language] = lines.shift().match(FENCE);
  const text = take(lines, (line) => !line.trim().startsWith(fence)).join("\n");
  lines.shift();
  const copy = element("button", ["Copy"], { type: "button", hidden: !navigator.clipboard });
  copy.onclick = () => navigator.clipboard.writeText(text).then(() => (copy.textContent = "Copied"));
  const bar = element("div", [element("span", [language]), copy]);
  return element("div", [bar, element("pre", [element("code", [text])])], { className: "code", dir: "ltr" });
}

function list(lines, depth) {
  const [, indent, number] = lines[0].match(ITEM);
  const items = [];
  for (let match = lines[0]?.match(ITEM); match && !match[2] === !number; match = lines[0]?.match(ITEM)) {
    const first = lines.shift().slice(match[0].length);
    const rest = take(lines, (line) => !line.trim() || line.search(/\S/) > indent.length + 1);
    const inner = rest.map((line) => line.slice(Math.min(match[0].length, line.search(/\S|$/))));
    items.push(element("li", blocks([first, ...inner], depth + 1)));
  }
  return number ? element("ol", items, { start: number }) : element("ul", items);
}

function table(lines) {
  const [head, , ...body] = take(lines, (line) => line.includes("|"));
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", cells(line).map((cell) => element(tag, spans(cell.trim()))));
  return element("table", [row(head, "th"), ...body.map((line) => row(line, "td"))]);
}

/** The reader of the block that starts at a line, unless that is a paragraph. */
function readerAt(lines, index, depth) {
  const line = lines[index];
  if (FENCE.test(line)) return codeBlock;
  if (RULE.test(line)) return () => lines.shift() && element("hr");
  if (HEADING.test(line)) {
    const [, level, text] = line.match(HEADING);
    return () => lines.shift() && element(`h${Math.min(level.length + 1, 4)}`, spans(text));
  }
  if (line.includes("|") && TABLE_RULE.test(lines[index + 1] ?? "")) return table;
  if (depth >= DEEPEST) return null;
  if (QUOTE.test(line)) {
    const quoted = () => take(lines, (next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
    return () => element("blockquote", blocks(quoted(), depth + 1));
  }
  return ITEM.test(line) ? list : null;
}

function blocks(lines, depth) {
  const paragraph = () => {
    const text = take(lines, (line, index) => line.trim() && !readerAt(lines, index, depth));
    return element("p", spans(text.join("\n")));
  };
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push((readerAt(lines, 0, depth) ?? paragraph)(lines, depth));
    else lines.shift();
  }
  return nodes;
}

/** Shows Markdown in `target`. Blocks that have not changed stay, and so does a selection in them. */
export function showMarkdown(target, text) {
  const nodes = blocks(text.split(/\r?\n/), 0);
  const changed = nodes.findIndex((node, index) => !node.isEqualNode(target.children[index] ?? null));
  const kept = changed < 0 ? nodes.length : changed;
  while (target.children.length > kept) target.lastChild.remove();
  target.append(...nodes.slice(kept));
}
