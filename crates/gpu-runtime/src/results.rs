//! A step's results on their way to the host: what to download, and how to read it.
//!
//! ```text
//! | a token for each output | the logits of each output that wants them | each output that is read |
//! ```

use celer_core::{Batch, GraphPlan, StepResult, Want};

use crate::step::NO_TOKEN;

/// One copy from the device into the download buffer. Sizes and places in that buffer count 32-bit words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Download {
    pub from: DownloadSource,
    pub first_word: usize,
    pub words: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DownloadSource {
    /// The buffer in which the sampler leaves each output's token.
    ChosenTokens,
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
    Logits(Download),
    /// The rows keep the padding that they have in scratch memory.
    Rows {
        download: Download,
        stride: usize,
        width: usize,
    },
}

impl ResultLayout {
    /// For a batch that its plan has checked.
    pub fn new(graph: &GraphPlan, batch: &Batch) -> Self {
        let mut layout = Self::default();
        if batch.outputs.iter().any(|output| matches!(output.want, Want::Token(_))) {
            layout.add_download(DownloadSource::ChosenTokens, batch.outputs.len());
        }
        for (index, output) in batch.outputs.iter().enumerate() {
            let place = match (&output.want, graph.logits) {
                (Want::Token(_), _) => Place::Token { word: index },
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
            Place::Token { word } if words[word] == NO_TOKEN => StepResult::NoToken,
            Place::Token { word } => StepResult::Token(words[word]),
            Place::Logits(download) => StepResult::Logits(floats(download).to_vec()),
            Place::Rows { download, stride, width } => StepResult::Rows(
                floats(download).chunks(stride).flat_map(|row| &row[..width]).copied().collect(),
            ),
        };
        self.results.iter().map(decode).collect()
    }
}
