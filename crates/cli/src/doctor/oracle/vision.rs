//! Compares a model that sees with transformers' results: its prompt, its pixels, its tower's features and its logits.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use celer::{ChatRequest, Constraint, Device, LoadOptions, Loader, Message, Model, Request, Tile};
use celer_core::ops::{self, Splice};
use celer_core::{Batch, GraphId, OutputId, Place, Plan, PlanOptions, Port, Span, States, StepResult, Token};
use celer_engine::VisionOptions;
use safetensors::SafeTensors;
use serde::Deserialize;

use super::Case;
use super::error::LogitError;
use crate::request_file::read_pictures;

pub(super) const EXPECTED: &str = "seen.safetensors";
const CONVERSATIONS: &str = "conversations.json";
/// Resamplers round their weights differently, in each of their passes.
const MAX_PIXEL_ERROR: u8 = 1;

#[derive(Deserialize)]
struct Conversation {
    messages: Vec<Message>,
    prompt_ids: Vec<u32>,
}

/// What transformers made of one conversation.
struct Expected {
    /// The bytes of each patch.
    patches: Vec<Vec<u8>>,
    /// For each placeholder, every level's features side by side.
    features: Vec<Vec<f32>>,
    /// The reply, and the logits from which each of its tokens was drawn.
    tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
}

pub(super) fn check(case: &Case, device: &Device, mut options: LoadOptions) -> Result<LogitError> {
    let folder = &case.folder;
    let conversations: Vec<Conversation> = serde_json::from_slice(&fs::read(folder.join(CONVERSATIONS))?)?;
    let bytes = fs::read(folder.join(EXPECTED))?;
    let file = SafeTensors::deserialize(&bytes)?;
    let limit = LogitError::limit(options.precision, false);
    (options.image_tokens, options.sequences) = (None, conversations.len());
    let loader = Loader::open_on(device, &case.model, options)?;
    let (prompter, plan) = (loader.prompter()?, loader.plan()?);
    let model = Model::start(prompter, loader.engine()?)?;

    let mut worst = LogitError::default();
    let mut accept = |error: LogitError, what: &str| {
        ensure!(error.is_within(limit), "in the {what}, the error is {error}");
        worst = worst.worse(error);
        Ok(())
    };
    let mut replies = Vec::new();
    for (number, Conversation { messages, prompt_ids }) in conversations.into_iter().enumerate() {
        let expected = Expected::read(&file, number)?;
        let mut conversation = ChatRequest::new(messages);
        read_pictures(&mut conversation, folder)?;
        let mut request = model.prompter().chat(&conversation)?;
        for prompt in [&request.prompt, &model.prompter().chat_verbatim(&conversation)?.prompt] {
            ensure!(*prompt == prompt_ids, "the prompt is {prompt:?}, not {prompt_ids:?}");
        }
        replace_pixels(&mut request.tiles, &expected.patches)?;
        accept(
            LogitError::between(&features(&plan, device, &request.tiles)?, &expected.features),
            "features",
        )?;
        replies.push((dictated(request, &expected.tokens, model.vocab()), expected.logits));
    }
    // They are all queued before any is read, so that they share steps.
    let running =
        Vec::from_iter(replies.into_iter().map(|(request, expected)| (model.generate(request), expected)));
    for (reply, expected) in running {
        let mut rows = Vec::new();
        for mut logprobs in reply?.collect::<Result<Vec<_>>>()?.into_iter().filter_map(|piece| piece.logprobs)
        {
            logprobs.top.sort_by_key(|&(token, _)| token);
            rows.push(centred(&Vec::from_iter(logprobs.top.iter().map(|&(_, logprob)| logprob))));
        }
        ensure!(rows.len() == expected.len(), "the reply has {} tokens, not {}", rows.len(), expected.len());
        accept(
            LogitError::between(&rows, &Vec::from_iter(expected.iter().map(|row| centred(row)))),
            "logits",
        )?;
    }
    Ok(worst)
}

impl Expected {
    fn read(file: &SafeTensors, conversation: usize) -> Result<Self> {
        let rows = |name: &str| {
            let tensor = file.tensor(&format!("{conversation}.{name}"))?;
            let row_bytes = tensor.data().len() / tensor.shape()[0];
            anyhow::Ok(tensor.data().chunks(row_bytes))
        };
        let floats = |row: &[u8]| Vec::from_iter(row.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        Ok(Self {
            patches: rows("patches")?.map(<[u8]>::to_vec).collect(),
            features: rows("features")?.map(floats).collect(),
            tokens: rows("tokens")?
                .map(|id| Ok(u32::from_le_bytes(id.try_into()?)))
                .collect::<Result<_>>()?,
            logits: rows("logits")?.map(floats).collect(),
        })
    }
}

/// Checks the tiles' pixels, and then gives them the reference's, so that the later stages are judged by themselves.
fn replace_pixels(tiles: &mut [Tile], patches: &[Vec<u8>]) -> Result<()> {
    let padded_bytes = patches[0].len().next_multiple_of(size_of::<u32>());
    let count = tiles.iter().map(Tile::bytes).sum::<usize>() / padded_bytes;
    ensure!(count == patches.len(), "the pictures have {count} patches, not {}", patches.len());
    let mut patches = patches.iter();
    for tile in tiles {
        let mut bytes = Vec::from_iter(tile.patches.iter().flat_map(|word| word.to_le_bytes()));
        for (ours, theirs) in bytes.chunks_mut(padded_bytes).zip(&mut patches) {
            let error = ours.iter().zip(theirs).map(|(a, b)| a.abs_diff(*b)).max().unwrap_or(0);
            ensure!(error <= MAX_PIXEL_ERROR, "a pixel is {error} levels off");
            ours[..theirs.len()].copy_from_slice(theirs);
        }
        tile.patches = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    }
    Ok(())
}

/// Runs the tower, and reads the feature store through a main graph that does nothing else.
fn features(plan: &Plan, device: &Device, tiles: &[Tile]) -> Result<Vec<Vec<f32>>> {
    let mut module = plan.module.clone();
    let VisionOptions { vision, patches, .. } =
        VisionOptions::of(&module).context("the model has no vision tower")?;
    let embedding = module.main().nodes[0].clone();
    let (mut nodes, mut outputs) = (vec![embedding.clone()], Vec::new());
    for level in 0..vision.levels.len() {
        let splice = module.node(ops::SPLICE_FEATURES, &embedding.outputs, Splice { level, adds: false })?;
        outputs.push(Port { name: "features", value: splice.outputs[0] });
        nodes.push(splice);
    }
    let main = &mut module.graphs[GraphId::MAIN.0];
    (main.nodes, main.outputs, module.states) = (nodes, outputs, States::default());
    let limits = celer_core::Limits { blocks: Vec::new(), slots: 0, ..plan.limits.clone() };
    let device = device.as_ref();
    let mut program = device.load(Plan::new(module, device.abilities(), limits, &PlanOptions::default())?)?;

    let mut all = Vec::new();
    for tile in tiles {
        let count = tile.tokens.area();
        let places = (0..count).map(|row| Place { feature_row: Some(row as u32), ..Place::of_text(row, 0) });
        program.submit(&vision.tower.batch(patches, tile, 0))?;
        program.collect()?;
        program.submit(&Batch {
            tokens: vec![Token::Id(0); count],
            spans: vec![Span { rows: 0..count, places: places.collect(), ..Span::default() }],
            reads: (0..vision.levels.len()).map(|index| OutputId { graph: GraphId::MAIN, index }).collect(),
            ..Batch::default()
        })?;
        let mut rows = vec![Vec::new(); count];
        for result in program.collect()? {
            let StepResult::Rows(level) = result else { bail!("a step gave no rows") };
            rows.iter_mut().zip(level.chunks(level.len() / count)).for_each(|(row, part)| row.extend(part));
        }
        all.append(&mut rows);
    }
    Ok(all)
}

/// A request whose reply must be these tokens, and that reports all the log-probabilities at each.
fn dictated(mut request: Request, tokens: &[u32], vocab: usize) -> Request {
    (request.max_tokens, request.ignore_eos, request.logprobs) = (tokens.len(), true, Some(vocab));
    request.constraint = Some(Box::new(Dictation { tokens: tokens.to_vec(), vocab }));
    request
}

struct Dictation {
    /// Those that are still to come.
    tokens: Vec<u32>,
    vocab: usize,
}

impl Constraint for Dictation {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let word_of =
            |token: u32, word: usize| if token as usize / 32 == word { 1 << (token % 32) } else { 0 };
        Ok(self
            .tokens
            .first()
            .map(|&token| (0..self.vocab.div_ceil(32)).map(|word| word_of(token, word)).collect()))
    }

    fn accept(&mut self, _: u32) -> Result<()> {
        self.tokens.remove(0);
        Ok(())
    }
}

/// Logits and log-probabilities differ only by a constant.
fn centred(row: &[f32]) -> Vec<f32> {
    let mean = row.iter().sum::<f32>() / row.len() as f32;
    row.iter().map(|value| value - mean).collect()
}
