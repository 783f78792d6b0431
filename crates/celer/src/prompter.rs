//! Turns conversations and text into requests, with the model's own defaults.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use celer_chat::{Chat, Prompt, ReplyRules};
use celer_checkpoint::{Checkpoint, GenerationConfig, Pipeline};

use crate::bans::Bans;
use crate::loop_guard::{self, LoopGuard};
use crate::pictures::{self, ImageAccess, Picture, Sight};
use crate::retrieval::TextReader;
use crate::{
    ChatRequest, ChatTemplate, Constraint, Detokenizer, ImageReader, LoadOptions, SamplingOptions, Task,
    Tile, Tokenizer,
};

pub(crate) const READS_ONLY_TEXT: &str = "this model reads only text";

/// A model's tokenizer, chat template, end tokens and sampling defaults.
#[non_exhaustive]
pub struct Prompter {
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    /// What `generation_config.json` recommends, and otherwise greedy.
    pub sampling: SamplingOptions,
    /// All that the config, the generation config, the tokenizer or the family names.
    pub end_tokens: Vec<u32>,
    pub(crate) names_sampling: bool,
    pub(crate) bans: Arc<Bans>,
    /// For a model that embeds or reranks.
    pub(crate) reader: Option<TextReader>,
    /// What it prepares pictures with, or else why it can't.
    pub(crate) sight: Result<Sight, String>,
    /// The name and the prompter of each named adapter.
    pub(crate) adapters: Vec<(String, Prompter)>,
}

/// One reply to generate. A [`Prompter`] makes it; then set what differs.
#[non_exhaustive]
pub struct Request {
    pub prompt: Vec<u32>,
    /// What the prompt's image tokens stand for, in order.
    pub tiles: Vec<Tile>,
    /// By default, the reply may fill the context.
    pub max_tokens: usize,
    pub sampling: SamplingOptions,
    /// Within this many tokens, no end token is sampled and no stop string counts, unless a constraint allows no other.
    pub min_tokens: usize,
    /// The reply ends just before any of these. One may spell a special token.
    pub stop: Vec<String>,
    /// More end tokens, which count even with `ignore_eos`.
    pub stop_tokens: Vec<u32>,
    /// Goes on past an end token, without banning it.
    pub ignore_eos: bool,
    /// Ends a reply that keeps repeating itself, with [`Finish::Loop`](crate::Finish::Loop). It changes no token.
    pub stop_loops: bool,
    /// Reports each token's log-probability, and those of this many of the likeliest.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens. The prefix cache is then not used.
    pub prompt_logprobs: Option<usize>,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Whether it uses the prefix cache. If not, it takes nothing from there and leaves nothing.
    pub reuse_prefix: bool,
    /// Requests share cached prefixes only if they have the same salt. Give each user their own.
    pub cache_salt: String,
    /// Requests with the same number count as one caller's, who takes turns with the others.
    pub group: Option<u64>,
    /// Turns the reply into text. It decides about special tokens and a leading space.
    pub detokenizer: Detokenizer,
}

impl Prompter {
    /// A prompter that samples greedily, and has no template and no end token. [`Loader`](crate::Loader) gives a model's own.
    pub fn new(tokenizer: Tokenizer) -> Self {
        Self {
            tokenizer,
            template: None,
            sampling: SamplingOptions::default(),
            end_tokens: Vec::new(),
            names_sampling: false,
            bans: Arc::default(),
            reader: None,
            sight: Err(READS_ONLY_TEXT.into()),
            adapters: Vec::new(),
        }
    }

    /// `width` is that of the model's vectors, if it gives any.
    pub(crate) fn load(checkpoint: &Checkpoint, options: &LoadOptions, width: usize) -> Result<Self> {
        let (model, adapter) = (checkpoint.path(), options.adapter.as_deref());
        let generation = checkpoint.generation();
        let pipeline = checkpoint.pipeline();
        let lowercases = pipeline.is_some_and(|pipeline| pipeline.text.lowercases);
        let tokenizer =
            if lowercases { Tokenizer::load_lowercasing(model)? } else { Tokenizer::load(model)? };
        let end_tokens = all_end_tokens(generation, &tokenizer, adapter)?;
        let template = match (&options.chat_template, adapter) {
            (Some(file), _) => Some(ChatTemplate::load_file(file, model)?),
            (None, Some(adapter)) => ChatTemplate::load_over(adapter, model)?,
            (None, None) => ChatTemplate::load(model)?,
        };
        let sampling = recommended_sampling(generation);
        let reader = pipeline
            .map(|pipeline| TextReader::new(pipeline, &tokenizer, template.as_ref(), width))
            .transpose()?;
        let bans = Bans::of(generation).into();
        let names_sampling = names_sampling(generation);
        Ok(Self { template, sampling, end_tokens, names_sampling, bans, reader, ..Self::new(tokenizer) })
    }

    /// Whether the model's files have any sampling setting. If not, it decodes greedily only for want of one, which is
    /// apt to loop. [`Request::stop_loops`] is for such a model, where the user has given no temperature and no limit.
    pub fn names_sampling(&self) -> bool {
        self.names_sampling
    }

    pub(crate) fn loop_guard(&self, prompt: &[u32]) -> LoopGuard {
        let end = &prompt[prompt.len().saturating_sub(loop_guard::PROMPT_TOKENS)..];
        LoopGuard::new(&self.tokenizer.decode(end))
    }

    /// A copy that reads only text, for an adapter that may have a template and an end token of its own.
    pub(crate) fn adapted(&self, template: Option<ChatTemplate>, end_token: Option<u32>) -> Result<Self> {
        let template = template.or_else(|| self.template.clone());
        let reader =
            self.reader.as_ref().map(|reader| reader.with_template(template.as_ref())).transpose()?;
        let mut end_tokens = self.end_tokens.clone();
        end_tokens.extend(end_token.filter(|token| !self.end_tokens.contains(token)));
        Ok(Self {
            tokenizer: self.tokenizer.clone(),
            template,
            sampling: self.sampling.clone(),
            end_tokens,
            names_sampling: self.names_sampling,
            bans: self.bans.clone(),
            reader,
            sight: Err(READS_ONLY_TEXT.into()),
            adapters: Vec::new(),
        })
    }

    /// The model's image processor, if it can see.
    pub fn image_reader(&self) -> Option<&ImageReader> {
        self.sight.as_ref().ok().map(|sight| &sight.reader)
    }

    /// Fails unless the model can see, with an error that says why it can't.
    pub fn require_sight(&self) -> Result<()> {
        self.sight.as_ref().map(drop).map_err(|reason| anyhow!("{reason}"))
    }

    /// What the model can do. A reranker that is a language model can generate too.
    pub fn tasks(&self) -> Vec<Task> {
        Pipeline::tasks(self.reader.as_ref().map(|reader| &reader.pipeline))
    }

    /// Fails unless the model can do this, with an error that says what it can do.
    pub fn require(&self, task: Task) -> Result<()> {
        if self.tasks().contains(&task) { Ok(()) } else { Err(self.unable_to(task)) }
    }

    pub(crate) fn unable_to(&self, task: Task) -> anyhow::Error {
        let abilities = Vec::from_iter(self.tasks().iter().map(Task::to_string));
        anyhow!("the model can {}, but it can't {task}", abilities.join(" and "))
    }

    /// Asks for the next turn of a conversation, as unparsed text. [`Model::chat`](crate::Model::chat) also parses the
    /// reply and enforces schemas.
    ///
    /// Roles are rewritten into a form that the template accepts. Outside system messages, the spelling of a special
    /// token is encoded as ordinary text.
    pub fn chat(&self, conversation: &ChatRequest) -> Result<Request> {
        let (prompt, tiles) = self.prepare(
            &self.chat_adapter()?,
            conversation.clone(),
            &ReplyRules::default(),
            ImageAccess::default(),
        )?;
        Ok(Request { tiles, detokenizer: prompt.detokenizer, ..self.tokens(prompt.ids) })
    }

    /// Like [`chat`](Self::chat), but renders exactly what it is given, as transformers does.
    pub fn chat_verbatim(&self, conversation: &ChatRequest) -> Result<Request> {
        let mut conversation = conversation.clone();
        let pictures = self.take_pictures(&mut conversation, ImageAccess::default())?;
        let mut text = self.chat_template()?.render(&conversation)?;
        if let (Ok(sight), [_, ..]) = (&self.sight, &pictures[..]) {
            text = sight.tokens().expand(&text, &texts_of(&pictures))?;
        }
        Ok(Request {
            tiles: pictures.into_iter().flat_map(|picture| picture.tiles).collect(),
            detokenizer: Detokenizer::new(&self.tokenizer),
            ..self.tokens(self.tokenizer.encode(&text)?)
        })
    }

    pub(crate) fn chat_adapter(&self) -> Result<Chat> {
        let picture_tokens = self.sight.as_ref().ok().map(Sight::tokens);
        Chat::with_pictures(self.tokenizer.clone(), self.chat_template()?.clone(), picture_tokens)
    }

    /// A conversation's prompt, with the tiles of its pictures.
    pub(crate) fn prepare(
        &self,
        chat: &Chat,
        mut conversation: ChatRequest,
        rules: &ReplyRules,
        access: ImageAccess,
    ) -> Result<(Prompt, Vec<Tile>)> {
        let pictures = self.take_pictures(&mut conversation, access)?;
        let prompt = chat.prepare_with_pictures(conversation, rules, &texts_of(&pictures))?;
        let tiles = prompt.pictures.iter().flat_map(|&number| pictures[number].tiles.clone()).collect();
        Ok((prompt, tiles))
    }

    fn take_pictures(&self, conversation: &mut ChatRequest, access: ImageAccess) -> Result<Vec<Picture>> {
        pictures::take(&mut conversation.messages, self.sight.as_ref().map_err(String::as_str), access)
    }

    fn chat_template(&self) -> Result<&ChatTemplate> {
        self.require(Task::Generate)?;
        self.template.as_ref().context(
            "the model has no chat template; give it one with --chat-template FILE, or plain text with --raw",
        )
    }

    /// About how many tokens some texts have, if they are megabytes that can't fit in `context`. It encodes only as much
    /// as shows that, so call it before making a prompt of text whose size is not known.
    pub fn tokens_if_far_past(&self, texts: &[&str], context: usize) -> Result<Option<usize>> {
        /// Less than this is quick to count exactly.
        const QUICK_BYTES: usize = 512 << 10;
        const PART_BYTES: usize = 32 << 10;
        let total = texts.iter().map(|text| text.len()).sum::<usize>();
        // Likewise, text of an ordinary size for the context is not worth counting twice.
        if total < QUICK_BYTES.max(context * 6) {
            return Ok(None);
        }
        let (mut tokens, mut bytes) = (0, 0);
        for mut rest in texts.iter().copied() {
            while !rest.is_empty() {
                let part;
                (part, rest) = rest.split_at(rest.floor_char_boundary(PART_BYTES));
                tokens += self.tokenizer.encode(part)?.len();
                bytes += part.len();
                // The margin covers the tokens that cutting adds.
                if tokens > context + context / 8 {
                    return Ok(Some(tokens * total / bytes));
                }
            }
        }
        Ok(None)
    }

    /// Asks to continue plain text, which gets a start token if the tokenizer adds one.
    pub fn text(&self, text: &str) -> Result<Request> {
        Ok(self.tokens(self.tokenizer.encode_with_specials(text)?))
    }

    /// Asks to continue exactly these tokens.
    pub fn tokens(&self, prompt: Vec<u32>) -> Request {
        Request {
            prompt,
            tiles: Vec::new(),
            max_tokens: usize::MAX,
            sampling: self.sampling.clone(),
            min_tokens: 0,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            ignore_eos: false,
            stop_loops: false,
            logprobs: None,
            prompt_logprobs: None,
            constraint: None,
            reuse_prefix: true,
            cache_salt: String::new(),
            group: None,
            detokenizer: Detokenizer::new(&self.tokenizer).continuing(),
        }
    }
}

impl Request {
    /// Refuses what a model with this context and vocabulary could not run.
    pub fn check(&self, context: usize, vocab: usize) -> Result<()> {
        let plain = celer_engine::Request::new(self.prompt.clone(), self.max_tokens);
        celer_engine::Request { sampling: self.sampling.clone(), ..plain }.check(context, vocab)
    }
}

fn texts_of(pictures: &[Picture]) -> Vec<&str> {
    pictures.iter().map(|picture| picture.text.as_str()).collect()
}

fn all_end_tokens(
    generation: &GenerationConfig,
    tokenizer: &Tokenizer,
    adapter: Option<&Path>,
) -> Result<Vec<u32>> {
    let mut end_tokens = [&generation.end_tokens[..], tokenizer.end_tokens()].concat();
    end_tokens.extend(generation.turn_enders.iter().filter_map(|spelling| tokenizer.token_id(spelling)));
    // A fine-tune with a template of its own may end its turns with another token too.
    if let Some(adapter) = adapter
        && let Some(spelling) = Tokenizer::end_spelling(adapter)?
    {
        end_tokens.extend(tokenizer.token_id(&spelling));
    }
    end_tokens.sort_unstable();
    end_tokens.dedup();
    Ok(end_tokens)
}

fn names_sampling(generation: &GenerationConfig) -> bool {
    let GenerationConfig { temperature, top_k, top_p, min_p, repetition_penalty, .. } = generation;
    top_k.is_some() || [temperature, top_p, min_p, repetition_penalty].into_iter().any(Option::is_some)
}

fn recommended_sampling(generation: &GenerationConfig) -> SamplingOptions {
    let mut sampling = SamplingOptions::default();
    sampling.temperature = generation.temperature.unwrap_or(sampling.temperature);
    sampling.top_k = generation.top_k.and_then(|k| k.try_into().ok()).unwrap_or(sampling.top_k);
    sampling.top_p = generation.top_p.unwrap_or(sampling.top_p);
    sampling.min_p = generation.min_p.unwrap_or(sampling.min_p);
    sampling.repetition_penalty = generation.repetition_penalty.unwrap_or(sampling.repetition_penalty);
    sampling
}
