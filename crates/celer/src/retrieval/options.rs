//! What a caller can say about the texts that it embeds or reranks.

/// One input to embed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Input<'a> {
    /// It gets the prompt, and the special tokens that the tokenizer adds.
    Text(&'a str),
    /// They are taken as they are.
    Tokens(&'a [u32]),
}

/// Start from the default and set what differs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// One of the model's own prompts, such as `query`, to put before each text. Without one, its default prompt applies.
    pub prompt_name: Option<String>,
    /// Keeps only this many of each embedding's first values, and scales those to length one.
    pub dimensions: Option<usize>,
    /// Whether each embedding is scaled to length one, whatever the model's files say.
    pub normalize: Option<bool>,
    /// Cuts an input that is past the model's limit, which is otherwise an error.
    pub truncate: bool,
}

/// Start from the default and set what differs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RerankOptions {
    /// One of the model's own prompts. Without one, its default prompt applies.
    pub prompt_name: Option<String>,
    /// A prompt of the caller's own, for a reranker that follows instructions. It wins over a name.
    pub instruction: Option<String>,
    /// Cuts each document to this many tokens first.
    pub max_document_tokens: Option<usize>,
    /// Cuts a query and a document that together are past the model's limit, which is otherwise an error.
    pub truncate: bool,
}
