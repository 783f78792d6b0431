// A growing reply is converted again and again, and its earlier code and formulas have not changed.

/** The cache is emptied when its results come to this many characters. */
const MAX_CHARACTERS = 8_000_000;

/**
 * @param {(kind: string, source: string) => string} convert
 * @returns {(kind: string, source: string) => string}
 */
export function memoized(convert) {
  /** @type {Map<string, string>} */
  const results = new Map();
  let characters = 0;
  return (kind, source) => {
    const key = `${kind} ${source}`;
    const known = results.get(key);
    if (known !== undefined) return known;
    if (characters > MAX_CHARACTERS) {
      results.clear();
      characters = 0;
    }
    const result = convert(kind, source);
    results.set(key, result);
    characters += result.length;
    return result;
  };
}
