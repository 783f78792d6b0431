//! `/infill`, which editors' plugins for llama-server call.

use celer::Infill;

use super::completion;
use crate::api::{infill, sampling};
use crate::ask::Ask;
use crate::error::Result;
use crate::field::Field;
use crate::job::Job;
use crate::limits;
use crate::respond::Writer;
use crate::service::Service;

pub(crate) fn infill(Ask { body, .. }: &Ask, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    // Plugins send the line that the cursor is on as `prompt`.
    let prefix = [body.get("input_prefix").required::<&str>()?, body.get("prompt").or("")?].concat();
    let suffix = body.get("input_suffix");
    let mut gap = Infill::new(&prefix, suffix.required()?);
    let mut prompt = infill::prompt(&gap, &suffix, service)?;

    let context = service.model.context();
    let reply = sampling::token_limit(&body.any(&["n_predict", "max_tokens"]), usize::MAX)?.min(context / 4);
    gap.other_files =
        newest_that_fit(&body.get("input_extra"), context.saturating_sub(prompt.ids.len() + reply), service)?;
    if !gap.other_files.is_empty() {
        prompt = infill::prompt(&gap, &suffix, service)?;
    }

    let (mut job, mut results) = completion::of_prompts(body, service, vec![prompt.ids])?;
    job.options.stop_tokens.extend(prompt.stop_tokens);
    let indent = body.get("n_indent");
    if body.get("stream").or(false)? {
        indent.unsupported(&[0.into()], "ask for the whole reply, and not a stream")?;
    }
    results.least_indent = indent.or(0)?;
    Ok((job, Box::new(results)))
}

/// A plugin sends all the snippets that it has, newest last, and leaves it to the server to drop what has no room.
fn newest_that_fit<'a>(
    extra: &Field<'a>,
    mut room: usize,
    service: &Service,
) -> Result<Vec<(&'a str, &'a str)>> {
    /// What goes around a snippet, and what joining it to the next may add.
    const FRAME_TOKENS: usize = 8;
    let read = |snippet: Field<'a>| Ok((snippet.get("filename").or("")?, snippet.get("text").required()?));
    let mut snippets: Vec<(&str, &str)> = extra.at_most(limits::TEXTS)?.map(read).collect::<Result<_>>()?;
    let mut fits = |&&(name, text): &&(&str, &str)| {
        let tokens = |text| service.tokenizer().encode_as_text(text).map_or(usize::MAX / 4, |ids| ids.len());
        let is_hopeless = service.check_size(&[name, text]).is_err();
        let left =
            (!is_hopeless).then(|| room.checked_sub(tokens(name) + tokens(text) + FRAME_TOKENS)).flatten();
        room = left.unwrap_or(0);
        left.is_some()
    };
    let kept = snippets.iter().rev().take_while(&mut fits).count();
    Ok(snippets.split_off(snippets.len() - kept))
}

/// A text up to its first line, after the first, that has fewer than `indent` spaces or tabs before its code.
pub(super) fn within_indent(text: &str, indent: usize) -> &str {
    let is_outside = |&start: &usize| {
        let line = text[start..].lines().next().unwrap_or_default();
        let code = line.trim_start_matches([' ', '\t']);
        !code.is_empty() && line.len() - code.len() < indent
    };
    let mut line_starts = text.match_indices('\n').map(|(place, _)| place + 1);
    &text[..line_starts.find(is_outside).unwrap_or(text.len())]
}
