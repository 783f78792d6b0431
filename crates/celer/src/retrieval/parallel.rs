//! Shares the tokenizing of many inputs among threads.

use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{process, thread};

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

/// If its threads can't start, the caller's own does all the work. So it does in a forked child, which has none of the
/// threads of the process whose id is kept here.
static THREADS: LazyLock<Option<(rayon::ThreadPool, u32)>> = LazyLock::new(|| {
    let count = thread::available_parallelism().ok()?.get().min(MAX_THREADS);
    let builder = rayon::ThreadPoolBuilder::new().num_threads(count).thread_name(|_| "celer-tokenize".into());
    Some((builder.build().ok()?, process::id()))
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
            && let Some((threads, owner)) = THREADS.as_ref()
            && *owner == process::id()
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
