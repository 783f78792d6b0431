// A markdown-it plugin that keeps characters which CommonMark takes for markup, where a model means them as they are.

/** Windows allows no longer path, and the bound keeps the search back from each backslash short. */
const MAX_PATH = 260;
/** The start of a word such as `C:\a`, `.\a`, `%TEMP%\a` or `\\host\a`, up to one of its backslashes. */
const PATH_SO_FAR = /(?:\b[a-z]:|(?:^|[\s("'])(?:\.{1,2}|\\\\\w+)|%\w+%)(?:\\\S*)?$/i;
const NETWORK_PATH = /^\\\\\w+\\/;

/** @param {any} markdown */
export function literals(markdown) {
  markdown.inline.ruler.before("escape", "literal", literal);

  // Stars straight after an operand can end emphasis but not start it, so `2**3 + 4**2` keeps them.
  markdown.inline.State = class extends markdown.inline.State {
    /**
     * @param {number} start
     * @param {boolean} canSplitWord
     */
    scanDelims(start, canSplitWord) {
      const run = super.scanDelims(start, canSplitWord);
      const followsOperand = /[a-z\d)\]]/i.test(this.src[start - 1] ?? "");
      return followsOperand ? { ...run, can_open: false } : run;
    }
  };
}

/**
 * An inline rule that takes a backslash in a Windows path, or a name such as Python's `__init__`, as text.
 * @param {any} state
 * @param {boolean} isLookingAhead
 * @returns {boolean}
 */
function literal(state, isLookingAhead) {
  const { src, pos, posMax } = state;
  if (src[pos] !== "\\" && src[pos] !== "_") return false;
  const [before, rest] = [src.slice(Math.max(0, pos - MAX_PATH), pos), src.slice(pos, Math.min(posMax, pos + MAX_PATH))];
  const isInPath = src[pos] === "\\" && (PATH_SO_FAR.test(before) || NETWORK_PATH.test(rest));
  const [text] = rest.match(isInPath ? /^\\[\\_$]*/ : /^__[a-z]+(?:_[a-z]+)*__/) ?? [];
  if (!text) return false;
  if (!isLookingAhead) state.pending += text;
  state.pos += text.length;
  return true;
}
