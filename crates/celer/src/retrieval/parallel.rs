//! Shares the tokenizing of many inputs among threads.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use celer_engine::EncodedText;
use rayon::prelude::*;

/// A little work is not worth waking the other threads for, so the caller's own works alone for this long.
const TIME_ALONE: Duration = Duration::from_micros(500);
/// A GPU reads tokens several times as fast as one thread makes them.
const MAX_THREADS: usize = 8;
/// Those threads have no allowance of memory, so they take only the inputs that need little.
const MAX_SHARED_BYTES: usize = 8 << 10;
/// The inputs between two looks at whether the work should go on.
const INPUTS_AT_ONCE: usize = 256;

/// If its threads can't start, the caller's own does all the work.
static THREADS: LazyLock<Option<rayon::ThreadPool>> = LazyLock::new(|| {
    let count = thread::available_parallelism().ok()?.get().min(MAX_THREADS);
    rayon::ThreadPoolBuilder::new().num_threads(count).thread_name(|_| "celer-tokenize".into()).build().ok()
});

/// Encodes the inputs below `count`, the short ones on several threads. An error is that of the first input that has one.
pub(super) fn encode_each(
    count: usize,
    bytes: impl Fn(usize) -> usize + Sync,
    encode: impl Fn(usize) -> Result<EncodedText> + Sync,
) -> Result<Vec<EncodedText>> {
    let (start, mut texts) = (Instant::now(), Vec::new());
    let if_short = |index| (bytes(index) <= MAX_SHARED_BYTES).then(|| encode(index));
    // What the other threads have made of the next inputs.
    let mut shared = Vec::new().into_iter();
    for index in 0..count {
        if shared.len() == 0
            && start.elapsed() > TIME_ALONE
            && let Some(threads) = THREADS.as_ref()
        {
            let next = (index..count.min(index + INPUTS_AT_ONCE)).into_par_iter();
            shared = threads.install(|| next.map(if_short).collect::<Vec<_>>()).into_iter();
        }
        let text = shared.next().flatten().unwrap_or_else(|| encode(index))?;
        ensure!(!text.tokens.is_empty(), "input {index} has no tokens; give it some text");
        celer_allowance::spend(size_of_val(&text.tokens[..]))?;
        texts.push(text);
    }
    Ok(texts)
}
