//! A step's results on their way to the host: what to download, and how to read it.
//!
//! ```text
//! | a token for   | a `DrawLogprobs` for each | the logits of each       | each output  |
//! | each output   | output, if any wants one  | output that wants them   | that is read |
//! ```

use std::mem::offset_of;

use celer_core::{Batch, GraphPlan, StepResult, Want};

use crate::draws::DrawLogprobs;
use crate::step::NO_TOKEN;

const LOGPROBS_WORDS: usize = size_of::<DrawLogprobs>() / size_of::<u32>();

/// One copy from the device into the download buffer. Sizes and places in that buffer count 32-bit words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Download {
    pub from: DownloadSource,
    pub first_word: usize,
    pub words: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DownloadSource {
    /// The list of chosen tokens, from this byte on.
    ChosenTokens(usize),
    /// The buffer in which the sampler leaves each output's [`DrawLogprobs`].
    Logprobs,
    /// Scratch memory, from this byte on.
    Scratch(usize),
}

/// Where the results of one step lie in its download buffer.
#[derive(Debug, Default)]
pub struct ResultLayout {
    downloads: Vec<Download>,
    results: Vec<Place>,
    words: usize,
}

/// Where one [`StepResult`] lies.
#[derive(Clone, Copy, Debug)]
enum Place {
    Token {
        word: usize,
    },
    TokenWithLogprobs {
        word: usize,
        /// The word at which its [`DrawLogprobs`] starts.
        logprobs: usize,
        top_count: usize,
    },
    Logits(Download),
    /// The rows keep the padding that they have in scratch memory.
    Rows {
        download: Download,
        stride: usize,
        width: usize,
    },
}

impl ResultLayout {
    /// The most words that a step takes if it wants only tokens and their log-probabilities.
    pub fn max_draw_words(outputs: usize) -> usize {
        outputs * (1 + LOGPROBS_WORDS)
    }

    /// For a batch that its plan has checked.
    pub fn new(graph: &GraphPlan, batch: &Batch) -> Self {
        let mut layout = Self::default();
        if batch.draws().next().is_some() {
            let from = DownloadSource::ChosenTokens(batch.first_chosen * size_of::<u32>());
            layout.add_download(from, batch.outputs.len());
        }
        let first_logprobs = layout.words;
        if batch.draws().any(|sampling| sampling.top_logprobs.is_some()) {
            layout.add_download(DownloadSource::Logprobs, batch.outputs.len() * LOGPROBS_WORDS);
        }
        for (index, output) in batch.outputs.iter().enumerate() {
            let place = match (&output.want, graph.logits) {
                (Want::Token(sampling), Some(logits)) => match sampling.top_logprobs {
                    None => Place::Token { word: index },
                    Some(count) => Place::TokenWithLogprobs {
                        word: index,
                        logprobs: first_logprobs + index * LOGPROBS_WORDS,
                        top_count: count.min(logits.width),
                    },
                },
                (Want::Logits, Some(logits)) => {
                    let from = DownloadSource::Scratch(logits.row_offset(index));
                    Place::Logits(layout.add_download(from, logits.width))
                }
                (Want::Nothing, _) | (_, None) => continue,
            };
            layout.results.push(place);
        }
        for read in &batch.reads {
            let view = graph.outputs[read.index];
            let words = view.bytes(batch.count(view.rows)) / size_of::<f32>();
            let download = layout.add_download(DownloadSource::Scratch(view.offset), words);
            layout.results.push(Place::Rows { download, stride: view.stride, width: view.width });
        }
        layout
    }

    fn add_download(&mut self, from: DownloadSource, words: usize) -> Download {
        let download = Download { from, first_word: self.words, words };
        self.words += words;
        if words > 0 {
            self.downloads.push(download);
        }
        download
    }

    /// The copies to queue after the step's kernels.
    pub fn downloads(&self) -> &[Download] {
        &self.downloads
    }

    /// The size of the download buffer.
    pub fn words(&self) -> usize {
        self.words
    }

    /// Reads the download buffer, once the copies are done.
    pub fn decode(&self, words: &[u32]) -> Vec<StepResult> {
        let floats = |download: Download| -> &[f32] {
            bytemuck::cast_slice(&words[download.first_word..][..download.words])
        };
        let decode = |place: &Place| match *place {
            Place::Token { word } | Place::TokenWithLogprobs { word, .. } if words[word] == NO_TOKEN => {
                StepResult::NoToken
            }
            Place::Token { word } => StepResult::Token(words[word]),
            Place::TokenWithLogprobs { word, logprobs, top_count } => {
                with_logprobs(words[word], &words[logprobs..], top_count)
            }
            Place::Logits(download) => StepResult::Logits(floats(download).to_vec()),
            Place::Rows { download, stride, width } => StepResult::Rows(
                floats(download).chunks(stride).flat_map(|row| &row[..width]).copied().collect(),
            ),
        };
        self.results.iter().map(decode).collect()
    }
}

/// `words` starts with the token's [`DrawLogprobs`].
fn with_logprobs(token: u32, words: &[u32], top_count: usize) -> StepResult {
    let field = |offset: usize| &words[offset / size_of::<u32>()..];
    let tokens = field(offset_of!(DrawLogprobs, top_tokens)).iter().copied();
    let logprobs = field(offset_of!(DrawLogprobs, top_logprobs)).iter().copied().map(f32::from_bits);
    StepResult::TokenWithLogprobs {
        token,
        logprob: f32::from_bits(field(offset_of!(DrawLogprobs, chosen))[0]),
        rank: field(offset_of!(DrawLogprobs, rank))[0],
        top: tokens.zip(logprobs).take(top_count).collect(),
    }
}
