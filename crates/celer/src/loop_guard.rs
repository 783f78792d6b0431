//! Notices when a reply has fallen into a loop, as greedy decoding with a small model often does.
//!
//! A *phrase* is any [`PHRASE_BYTES`] of the reply, and a *stale run* is text in which no phrase is new. A reply loops
//! once a stale run is long, and repeats itself too. That covers a cycle of any period, and a few sentences that come
//! back in no fixed order. Counting and tables keep making new phrases, and a chorus or a second copy of some code is a
//! run that doesn't repeat itself.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::mem;

/// Long enough that rows of a few symbols, such as those of a truth table, still differ.
const PHRASE_BYTES: usize = 48;
/// A stale run may be this long, which is about 300 tokens.
const ALLOWED_BYTES: usize = 1200;
/// If its words are the prompt's, the repetition was probably asked for, so it may go on up to both of these.
const PROMPTED_BYTES: usize = 6000;
const PROMPTED_REPEATS: usize = 250;
/// How often a run must say its phrases, on average.
const MIN_REPEATS: usize = 2;
/// All phrases are forgotten at this many, which bounds the memory at about 300 KB, and the period of a cycle.
const MAX_PHRASES: usize = 14_000;
/// A longer line is read in parts.
const MAX_LINE_BYTES: usize = 256;
/// How much of the prompt's end is searched for a run's words.
pub(crate) const PROMPT_TOKENS: usize = 256;

#[derive(Default)]
pub(crate) struct LoopGuard {
    /// In lower case.
    prompt: String,
    /// What has not been read yet, since a line's number can be told only from what follows it.
    line: Vec<u8>,
    is_mid_line: bool,
    /// The phrase that ends at `position`.
    phrase: Vec<u8>,
    /// Bytes read.
    position: usize,
    /// Where each phrase last ended, by its hash.
    last_seen: HashMap<u64, usize>,
    /// Where the last new phrase ended.
    run_start: usize,
    /// The different phrases since then.
    run_phrases: usize,
}

impl LoopGuard {
    pub(crate) fn new(prompt_end: &str) -> Self {
        Self { prompt: prompt_end.to_lowercase(), ..Self::default() }
    }

    /// Takes the bytes of the reply's next token, and says whether the reply now loops.
    pub(crate) fn push(&mut self, token: &[u8]) -> bool {
        // A token that has no spelling can be repeated too.
        let bytes = if token.is_empty() { b"\0" } else { token };
        let mut loops = false;
        for &byte in bytes {
            self.line.push(byte);
            if byte == b'\n' || self.line.len() >= MAX_LINE_BYTES {
                self.read_line();
                loops = self.loops();
            }
        }
        loops
    }

    fn read_line(&mut self) {
        let mut line = mem::take(&mut self.line);
        if !self.is_mid_line {
            drop_item_number(&mut line);
        }
        self.is_mid_line = !line.ends_with(b"\n");
        line.into_iter().for_each(|byte| self.read_byte(byte));
    }

    fn read_byte(&mut self, byte: u8) {
        if self.phrase.len() == PHRASE_BYTES {
            self.phrase.remove(0);
        }
        self.phrase.push(byte);
        self.position += 1;
        if self.last_seen.len() == MAX_PHRASES {
            self.last_seen.clear();
        }
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&self.phrase);
        match self.last_seen.insert(hash, self.position) {
            None => (self.run_start, self.run_phrases) = (self.position, 0),
            Some(earlier) if earlier <= self.run_start => self.run_phrases += 1,
            Some(_) => {}
        }
    }

    fn loops(&self) -> bool {
        let run = self.position - self.run_start;
        let repeats = run / self.run_phrases.max(1);
        let may_be_wanted = || run <= PROMPTED_BYTES && repeats <= PROMPTED_REPEATS && self.is_prompted();
        run > ALLOWED_BYTES && repeats >= MIN_REPEATS && !may_be_wanted()
    }

    fn is_prompted(&self) -> bool {
        let phrase = String::from_utf8_lossy(&self.phrase).to_lowercase();
        let mut words =
            phrase.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).peekable();
        words.peek().is_some() && words.all(|word| self.prompt.contains(word))
    }
}

/// Takes the number out of a line such as `12. Stir.` or `**Step 12:** Stir.`, since a list that loops goes on counting.
fn drop_item_number(line: &mut Vec<u8>) {
    /// Room for an indent, some markup and a word.
    const MAX_LEAD_BYTES: usize = 16;
    let Some(start) = line.iter().take(MAX_LEAD_BYTES).position(u8::is_ascii_digit) else { return };
    let end = start + line[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let is_letter = |byte: &u8| byte.is_ascii_alphabetic() || !byte.is_ascii();
    if let [b'.' | b')' | b':', b' ' | b'*', item @ ..] = &line[end..]
        && item.iter().any(is_letter)
    {
        line.drain(start..end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many bytes of the reply are let through, if it is cut.
    fn cut(prompt: &str, reply: &str) -> Option<usize> {
        let mut guard = LoopGuard::new(prompt);
        reply.as_bytes().chunks(3).position(|token| guard.push(token)).map(|tokens| tokens * 3)
    }

    fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
        (1..=count).map(|number| line(number) + "\n").collect()
    }

    /// Text with no repeated phrase.
    fn prose(from: usize, words: usize) -> String {
        (from..from + words).map(|number| format!("word{} ", number * 7919)).collect()
    }

    #[test]
    fn a_cycle_of_any_period_is_cut_within_a_few_turns() {
        for cycle in ["!", "\n", "感到温暖，", "* 1/2 cup milk\n", &prose(0, 40), &prose(0, 600)] {
            let bytes = cut("Hello", &cycle.repeat(30_000 / cycle.len())).expect(cycle);
            assert!(bytes < 3 * cycle.len() + 1600, "{bytes} bytes of {cycle}");
        }
    }

    #[test]
    fn a_cycle_is_found_after_more_text_than_is_remembered() {
        assert!(cut("Hello", &(prose(0, 5000) + &"Again and again. ".repeat(200))).is_some());
    }

    #[test]
    fn a_list_that_counts_but_repeats_its_items_is_cut() {
        let steps =
            ["Simmer for 10 minutes, stirring now and then.", "Add the milk and the sugar to the pot."];
        let in_no_order = |number: usize| steps[number.count_ones() as usize % 2];
        assert!(cut("Hello", &lines(80, |number| format!("{number}. {}", in_no_order(number)))).is_some());
        assert!(cut("Hello", &lines(80, |number| format!("**Day {number}:** Rest and stretch."))).is_some());
    }

    #[test]
    fn text_that_is_repetitive_by_nature_goes_on() {
        let (chorus, code) = (prose(0, 30), prose(0, 300));
        for reply in [
            lines(3000, |number| number.to_string()),
            lines(1000, |number| format!("{number}.")),
            lines(1000, |number| format!("{number} sheep")),
            lines(1000, |number| format!("{number}.5 kg")),
            lines(300, |number| format!("{number}. 7 times {number} is {}", 7 * number)),
            lines(300, |number| format!("| {number} | yes | no |")),
            lines(256, |number| format!("{number:08b}").replace("", " | ")),
            lines(99, |number| {
                format!("{number} bottles of beer on the wall.\nTake one down and pass it around.")
            }),
            lines(100, |number| {
                format!("#[test]\nfn adds() {{\n    assert_eq!(add({number}, 0), {number});\n}}")
            }),
            lines(6, |verse| format!("{}\n{chorus}\n{chorus}", prose(100 * verse, 20))),
            lines(5, |draft| format!("Draft number {draft} is\n{code}")),
            lines(20, |number| format!("{number}. All work and no play makes Jack a dull boy.")),
        ] {
            assert_eq!(cut("Hello", &reply), None, "{reply:.80}");
        }
    }

    #[test]
    fn repetition_that_was_asked_for_goes_on_for_longer() {
        let line = "I will not talk in class, not even about loops.\n";
        let prompt = format!("Write this 100 times: {line}");
        assert_eq!(cut(&prompt, &line.repeat(100)), None);
        assert!(cut("Hello", &line.repeat(100)).is_some() && cut(&prompt, &line.repeat(200)).is_some());
        assert!(cut("What rhymes with cat?", &"* cat\n".repeat(300)).is_some());
    }
}
