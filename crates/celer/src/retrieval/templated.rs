//! Texts that reach a model through its chat template, as messages.

use anyhow::Result;
use celer_checkpoint::Templating;
use celer_tokenizer::{Controls, Guard};
use serde_json::{Map, Value, json};

use super::truncation::{Limit, Start, cut_before_end};
use crate::{ChatRequest, ChatTemplate, Message, Tokenizer};

/// The prompt that Qwen3-Reranker was trained on. Its first release has only a chat model's template.
const QWEN3_RERANKER: &str = concat!(
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct ",
    "provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: ",
    "{{ messages[0].content if messages[0].role == 'system' ",
    "else 'Given a web search query, retrieve relevant passages that answer the query' }}\n",
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}",
    "{{ '<|im_end|>\\n<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}"
);

/// By these, sentence-transformers tells a template whose messages have lists of parts.
const SIGNS_OF_PARTS: [&str; 5] = ["content[0]", ".type", "'type'", "\"type\"", "message.content["];

pub(super) const TEXT_ROLES: &[&str] = &["user"];
pub(super) const PAIR_ROLES: &[&str] = &["query", "document"];

pub(super) struct Templated {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    controls: Controls,
    /// One for each text of an input.
    roles: &'static [&'static str],
    has_parts: bool,
    variables: Map<String, Value>,
}

impl Templated {
    pub(super) fn new(
        template: ChatTemplate,
        tokenizer: &Tokenizer,
        roles: &'static [&'static str],
        settings: &Templating,
    ) -> Result<Self> {
        let source = template.sources();
        let mut variables = Map::from_iter([("add_generation_prompt".to_owned(), false.into())]);
        variables.extend(settings.variables.clone());
        Ok(Self {
            template,
            tokenizer: tokenizer.clone(),
            controls: Controls::new(tokenizer, &source)?,
            roles,
            has_parts: settings.has_parts.unwrap_or(SIGNS_OF_PARTS.iter().any(|sign| source.contains(sign))),
            variables,
        })
    }

    /// There is none unless the tokenizer is Qwen's.
    pub(super) fn qwen3_reranker(tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let is_qwen =
            ["<|im_start|>", "<think>"].iter().all(|spelling| tokenizer.token_id(spelling).is_some());
        let new =
            || Self::new(ChatTemplate::new(QWEN3_RERANKER), tokenizer, PAIR_ROLES, &Templating::default());
        is_qwen.then(new).transpose()
    }

    /// Whether every text shows in the result. A chat model's template drops the roles that it does not know.
    pub(super) fn shows_texts(&self) -> bool {
        let texts = &["qzxj", "jxzq"][..self.roles.len()];
        self.render("", texts, str::to_owned)
            .is_ok_and(|rendered| texts.iter().all(|text| rendered.contains(text)))
    }

    /// The tokens of one input. If it is cut, what the template puts after the texts is kept.
    pub(super) fn encode(&self, prompt: &str, texts: &[Start], limit: Limit) -> Result<Vec<u32>> {
        let mut ids = self.encode_whole(prompt, &Vec::from_iter(texts.iter().map(|start| start.text)))?;
        limit.check(ids.len(), texts.iter().map(|start| start.tokens_left_out).sum())?;
        if ids.len() > limit.tokens {
            cut_before_end(&mut ids, limit.tokens, self.closing_tokens(prompt)?);
        }
        Ok(ids)
    }

    /// How many of the last tokens are the same whatever the texts are.
    fn closing_tokens(&self, prompt: &str) -> Result<usize> {
        let [one, other] =
            ["0", "1 2 3 4"].map(|filler| self.encode_whole(prompt, &vec![filler; self.roles.len()]));
        Ok(one?.iter().rev().zip(other?.iter().rev()).take_while(|(one, other)| one == other).count())
    }

    /// The spelling of a special token in a text stays text, so that no document can write the model's answer.
    fn encode_whole(&self, prompt: &str, texts: &[&str]) -> Result<Vec<u32>> {
        let guard = Guard::new(&self.controls, &(texts.concat() + prompt))?;
        let rendered = self.render(prompt, texts, |text| guard.marked(text, &[]))?;
        Ok(guard.encode(&self.tokenizer, &rendered)?.1)
    }

    fn render(&self, prompt: &str, texts: &[&str], guarded: impl Fn(&str) -> String) -> Result<String> {
        let system = (!prompt.is_empty()).then_some((&"system", &prompt));
        let messages = system.into_iter().chain(self.roles.iter().zip(texts)).map(|(role, text)| {
            let mut message = Message::new(role, guarded(text));
            if self.has_parts {
                message.set("content", json!([{"type": "text", "text": message.text()}]));
            }
            message
        });
        let mut request = ChatRequest::new(messages.collect());
        request.chat_template_kwargs = self.variables.clone();
        self.template.render(&request)
    }
}
