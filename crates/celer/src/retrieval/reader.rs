//! Turns the inputs of an embedder or a reranker into tokens, as the model's own files say.

use anyhow::{Context, Result, ensure};
use celer_checkpoint::{Answer, Pipeline};
use celer_engine::EncodedText;
use celer_tokenizer::Frame;

use super::options::{EmbedOptions, Input, RerankOptions};
use super::parallel::encode_each;
use super::templated::{PAIR_ROLES, TEXT_ROLES, Templated};
use super::truncation::{Limit, Start, cut_before_end, longest_first};
use crate::{ChatTemplate, Task, Tokenizer};

pub(crate) struct TextReader {
    pub(crate) pipeline: Pipeline,
    /// See [`PoolRequest::answers`](celer_engine::PoolRequest::answers).
    pub(super) answers: Vec<u32>,
    tokenizer: Tokenizer,
    form: Form,
    /// That of the model's vectors.
    width: usize,
}

/// What surrounds an input's texts.
enum Form {
    Plain(Frame),
    Templated(Box<Templated>),
}

impl TextReader {
    pub(crate) fn new(
        pipeline: &Pipeline,
        tokenizer: &Tokenizer,
        template: Option<&ChatTemplate>,
        width: usize,
    ) -> Result<Self> {
        let id_of = |word| {
            tokenizer
                .token_id(word)
                .with_context(|| format!("the tokenizer has no token `{word}` to rerank by"))
        };
        let answers = match pipeline.answer() {
            None => Vec::new(),
            Some(Answer::Ids { yes, no }) => [yes].into_iter().chain(no).collect(),
            Some(Answer::Words) => vec![id_of("yes")?, id_of("no")?],
        };
        let form = Form::new(pipeline, tokenizer, template)?;
        Ok(Self { pipeline: pipeline.clone(), answers, tokenizer: tokenizer.clone(), form, width })
    }

    pub(crate) fn with_template(&self, template: Option<&ChatTemplate>) -> Result<Self> {
        Self::new(&self.pipeline, &self.tokenizer, template, self.width)
    }

    pub(super) fn width(&self) -> usize {
        self.width.min(self.pipeline.text.dimensions.unwrap_or(usize::MAX))
    }

    pub(super) fn embed(
        &self,
        inputs: &[Input],
        options: &EmbedOptions,
        context: usize,
    ) -> Result<Vec<EncodedText>> {
        let prompt = self.prompt(options.prompt_name.as_deref())?;
        let has_ids = inputs.iter().any(|input| matches!(input, Input::Tokens(_)));
        ensure!(
            !has_ids || options.prompt_name.is_none(),
            "token ids are taken as they are, so they can't have a `prompt_name`"
        );
        let first_pooled = self.first_pooled(prompt)?;

        let bytes = |index: usize| if let Input::Text(text) = inputs[index] { text.len() } else { 0 };
        encode_each(inputs.len(), bytes, |index| {
            let limit = Limit { index, tokens: context, truncates: options.truncate };
            match inputs[index] {
                Input::Text(text) => Ok(EncodedText { first_pooled, ..self.text(prompt, text, limit)? }),
                Input::Tokens(ids) => {
                    limit.check(ids.len(), 0)?;
                    let mut tokens = ids.to_vec();
                    let is_closed = ids.last().is_some_and(|&id| self.tokenizer.is_special(id));
                    cut_before_end(&mut tokens, context, is_closed.into());
                    Ok(EncodedText { tokens, ..EncodedText::default() })
                }
            }
        })
    }

    pub(super) fn rerank(
        &self,
        query: &str,
        documents: &[&str],
        options: &RerankOptions,
        context: usize,
    ) -> Result<Vec<EncodedText>> {
        let prompt =
            options.instruction.as_deref().map_or_else(|| self.prompt(options.prompt_name.as_deref()), Ok)?;
        let limit = |index| Limit { index, tokens: context, truncates: options.truncate };
        let most = options.max_document_tokens;
        let query = Start::of(query, context, &self.tokenizer)?;
        match &self.form {
            Form::Templated(form) => {
                let bytes = |index: usize| prompt.len() + query.text.len() + documents[index].len();
                encode_each(documents.len(), bytes, |index| {
                    self.templated_pair(form, prompt, query, documents[index], most, limit(index))
                })
            }
            Form::Plain(frame) => {
                let query_ids = self.tokenizer.encode(&[prompt, query.text].concat())?;
                let pair = |index: usize| {
                    let (document, ids) =
                        self.document(documents[index], most.unwrap_or(usize::MAX), context)?;
                    let (first, second) = (query_ids.len(), ids.len());
                    let left_out = query.tokens_left_out + document.tokens_left_out;
                    limit(index).check(first + second + frame.added(), left_out)?;
                    let lengths = [first + query.tokens_left_out, second + document.tokens_left_out];
                    let [first, second] = longest_first(lengths, context.saturating_sub(frame.added()));
                    let (tokens, second_text) = frame.around(&[&query_ids[..first], &ids[..second]]);
                    Ok(EncodedText { tokens, second_text, first_pooled: 0 })
                };
                encode_each(documents.len(), |index| documents[index].len(), pair)
            }
        }
    }

    /// The template takes text, so a document is tokenized by itself only if it is to be cut to `most` tokens.
    fn templated_pair(
        &self,
        form: &Templated,
        prompt: &str,
        query: Start,
        document: &str,
        most: Option<usize>,
        limit: Limit,
    ) -> Result<EncodedText> {
        let (start, cut) = match most {
            Some(most) => {
                let (start, ids) = self.document(document, most, limit.tokens)?;
                (start, (ids.len() == most).then(|| self.tokenizer.decode(&ids)))
            }
            None => (Start::of(document, limit.tokens, &self.tokenizer)?, None),
        };
        let document = Start { text: cut.as_deref().unwrap_or(start.text), ..start };
        Ok(EncodedText { tokens: form.encode(prompt, &[query, document], limit)?, ..EncodedText::default() })
    }

    fn text(&self, prompt: &str, text: &str, limit: Limit) -> Result<EncodedText> {
        let start = Start::of(text, limit.tokens, &self.tokenizer)?;
        let tokens = match &self.form {
            Form::Templated(form) => form.encode(prompt, &[start], limit)?,
            Form::Plain(frame) => {
                let mut ids = self.tokenizer.encode(&[prompt, start.text].concat())?;
                limit.check(ids.len() + frame.added(), start.tokens_left_out)?;
                ids.truncate(limit.tokens.saturating_sub(frame.added()));
                frame.around(&[&ids]).0
            }
        };
        Ok(EncodedText { tokens, ..EncodedText::default() })
    }

    /// The start of a document, and up to `most` of its tokens.
    fn document<'a>(&self, text: &'a str, most: usize, context: usize) -> Result<(Start<'a>, Vec<u32>)> {
        let mut start = Start::of(text, context, &self.tokenizer)?;
        let mut ids = self.tokenizer.encode(start.text)?;
        ids.truncate(most);
        start.tokens_left_out = start.tokens_left_out.min(most - ids.len());
        Ok((start, ids))
    }

    fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let settings = &self.pipeline.text;
        let Some(name) = name.or(settings.default_prompt.as_deref()) else { return Ok("") };
        settings.prompts.get(name).map(String::as_str).with_context(|| {
            let names = Vec::from_iter(settings.prompts.keys().map(String::as_str));
            format!("the model has no prompt named {name:.80?}; its prompts are: {}", names.join(", "))
        })
    }

    /// Where a text's own tokens begin, if those of its prompt are not pooled.
    fn first_pooled(&self, prompt: &str) -> Result<usize> {
        let Form::Plain(frame) = &self.form else { return Ok(0) };
        if prompt.is_empty() || self.pipeline.pools_prompt() {
            return Ok(0);
        }
        let (ids, _) = frame.around(&[&self.tokenizer.encode(prompt)?]);
        Ok(ids.len() - usize::from(ids.last().is_some_and(|&id| self.tokenizer.is_special(id))))
    }
}

impl Form {
    fn new(pipeline: &Pipeline, tokenizer: &Tokenizer, template: Option<&ChatTemplate>) -> Result<Self> {
        let has_pairs = pipeline.task == Task::Rerank;
        let Some((template, settings)) = template.zip(pipeline.text.templating.as_ref()) else {
            return if has_pairs { tokenizer.pair_frame() } else { tokenizer.frame() }.map(Self::Plain);
        };
        let own = Templated::new(
            template.clone(),
            tokenizer,
            if has_pairs { PAIR_ROLES } else { TEXT_ROLES },
            settings,
        )?;
        let form =
            if has_pairs && !own.shows_texts() { Templated::qwen3_reranker(tokenizer)? } else { Some(own) };
        let form = form.context(
            "the chat template has no place for the roles `query` and `document`, so the model can't rerank",
        )?;
        Ok(Self::Templated(form.into()))
    }
}
