//! Prints the one reply of `run` or `generate`.

use anyhow::Result;
use celer::{ChatEvent, ChatReply, Finish, Reply, Speed, Usage};
use serde_json::json;

use crate::reply::{Advice, ReasoningPrinter, ReplyArgs, report_speed};

const ADVICE: Advice = Advice {
    full_context: "shorten the prompt or raise --ctx-size",
    looping: "try --temp 0.7, or give -n N to let it go on",
};

/// Streams a reply, or gathers it for `--json`.
#[derive(Default)]
pub(crate) struct Printer {
    as_json: bool,
    ids: Vec<u32>,
    text: String,
    finish: Option<Finish>,
    usage: Usage,
    speed: Speed,
}

impl Printer {
    pub(crate) fn new(as_json: bool) -> Self {
        Self { as_json, ..Self::default() }
    }

    fn print(&mut self, text: &str) -> Result<()> {
        self.text += text;
        if self.as_json { Ok(()) } else { out!("{text}") }
    }

    pub(crate) fn print_all(&mut self, mut reply: Reply) -> Result<()> {
        for piece in &mut reply {
            let piece = piece?;
            self.print(&piece.text)?;
            self.ids.extend(piece.token);
            self.finish = piece.finish;
        }
        (self.usage, self.speed) = (reply.usage(), reply.speed());
        Ok(())
    }

    /// Reasoning goes to stderr, so that stdout has only what fits the format.
    pub(crate) fn print_answer(&mut self, mut reply: ChatReply) -> Result<()> {
        let mut reasoning = ReasoningPrinter::default();
        while let Some(delta) = reply.next_delta() {
            let delta = delta?.check()?;
            for event in delta.events {
                reasoning.see(&event);
                if let ChatEvent::Text(text) = event {
                    self.print(&text)?;
                }
            }
            self.ids.extend(delta.token);
            self.finish = delta.end.map(|end| end.finish);
        }
        (self.usage, self.speed) = (reply.usage(), reply.speed());
        Ok(())
    }

    pub(crate) fn is_cut_short(&self) -> bool {
        self.finish.as_ref().is_some_and(Finish::is_cut_short)
    }

    pub(crate) fn finish(&self, prompt_ids: &[u32], args: &ReplyArgs) -> Result<()> {
        if !self.as_json {
            outln!("")?;
        }
        args.report_cut(self.usage, self.finish.as_ref(), &ADVICE);
        if !self.as_json {
            report_speed(self.usage, self.speed);
            return Ok(());
        }
        let result = json!({
            "prompt_ids": prompt_ids,
            "ids": self.ids,
            "text": self.text,
            "finish_reason": if self.is_cut_short() { "length" } else { "stop" },
            "prefill_tok_s": self.speed.prefill,
            "decode_tok_s": self.speed.decode,
        });
        outln!("{result}")
    }
}
