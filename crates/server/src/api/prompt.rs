//! Raw prompts: text, token ids or a mix of both, and lists of those.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::field::{Field, Kind};
use crate::limits;
use crate::service::Service;

/// A list that holds a token id is one prompt. Any other list is several.
pub(super) fn split<'a>(field: &Field<'a>) -> Result<Vec<Field<'a>>> {
    match field.value {
        Value::Array(items) if items.is_empty() => Err(field.error("is empty; give at least one token")),
        Value::Array(items) if !items.iter().any(Value::is_number) => {
            Ok(field.at_most(limits::CHOICES)?.collect())
        }
        _ => Ok(vec![field.clone()]),
    }
}

/// The ids of a prompt that is to run. Text at its start gets the tokenizer's start token.
pub(super) fn ids(prompt: &Field, service: &Service) -> Result<Vec<u32>> {
    let pieces = prompt.value.as_array().map_or(std::slice::from_ref(prompt.value), Vec::as_slice);
    let given = pieces.iter().filter(|piece| piece.is_number()).count();
    let context = service.model.context();
    if given >= context {
        return Err(Error::too_long(pieces.len(), given == pieces.len(), context));
    }
    service.check_size(&Vec::from_iter(pieces.iter().filter_map(Value::as_str)))?;
    let tokenizer = service.tokenizer();
    match encode(prompt, service, |text, is_first| {
        if is_first { tokenizer.encode_with_specials(text) } else { tokenizer.encode(text) }
    })? {
        ids if ids.len() >= context => Err(Error::too_long(ids.len(), true, context)),
        ids => Ok(ids),
    }
}

/// Encodes each text with `encoder`, which is told whether it comes first.
pub(super) fn encode(
    prompt: &Field,
    service: &Service,
    encoder: impl Fn(&str, bool) -> anyhow::Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    match prompt.value {
        Value::String(text) => return encoder(text, true).map_err(Error::invalid),
        Value::Array(_) => {}
        _ => return Err(prompt.expected("a string or a list of token ids")),
    }
    let mut ids = Vec::new();
    for (index, piece) in prompt.items()?.enumerate() {
        match piece.value.as_str() {
            Some(text) => ids.extend(encoder(text, index == 0).map_err(Error::invalid)?),
            None => ids.push(token_id(&piece, service)?),
        }
    }
    Ok(ids)
}

pub(super) fn token_id(field: &Field, service: &Service) -> Result<u32> {
    let vocab = service.model.vocab();
    let id = field.required::<u32>().ok().filter(|&id| (id as usize) < vocab);
    id.ok_or_else(|| field.expected(format!("a token id below the vocabulary's size of {vocab}")))
}

/// A list that holds only token ids. There may be a million, so only one at fault becomes a field.
pub(super) fn token_ids(list: &Field, service: &Service) -> Result<Vec<u32>> {
    let vocab = service.model.vocab();
    let id = |(index, value)| match <u32 as Kind>::of(value) {
        Some(id) if (id as usize) < vocab => Ok(id),
        _ => token_id(&list.item(index), service),
    };
    list.required::<&Vec<_>>()?.iter().enumerate().map(id).collect()
}
