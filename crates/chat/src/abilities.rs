//! Finds out what a template can show, by rendering small conversations and looking for their words.

use celer_template::Message;
use celer_tools::probe::{
    ANSWER, Form, KEYS, Probe, QUESTION, REASONING, RESULT, TOOLS, VALUES, answer, in_order, question,
    with_answer, with_reasoning,
};
use celer_tools::{Found, Frame};
use serde_json::json;

use crate::pictures::PictureTokens;

const SYSTEM: &str = "probe_system";
const LATER: &str = "probe_later";
/// [`RESULT`] as a JSON string, with one of its letters escaped.
const ESCAPED_RESULT: &str = r#""\u0070robe_result""#;

#[derive(Clone)]
pub(crate) struct TemplateAbilities {
    pub(crate) form: Form,
    pub(crate) system: SystemPlace,
    /// It shows a later system turn where it stands, and leaves what comes before as it was.
    pub(crate) later_system: bool,
    /// A role may speak twice in a row.
    pub(crate) repeats: bool,
    /// A user may speak after a tool's result.
    pub(crate) user_after_result: bool,
    pub(crate) empty_answers: bool,
    /// It has no place for reasoning, but leaves it in an answer's text.
    pub(crate) inline_reasoning: bool,
    pub(crate) tools: bool,
    /// It shows earlier calls in the model's dialect.
    pub(crate) calls: bool,
    pub(crate) several_calls: bool,
    pub(crate) preambles: Preambles,
    pub(crate) results: bool,
    /// It shows a result that follows no call, as when a client has shortened the history.
    pub(crate) orphan_results: bool,
    /// A call may have a second result.
    pub(crate) extra_results: bool,
    /// It parses a result that is JSON, and writes it out again without its escapes.
    pub(crate) unescapes_results: bool,
    /// It prints a picture's marker for a part of that type in a user's turn.
    pub(crate) picture_parts: bool,
    /// How it ends a prompt when it opens the reasoning.
    pub(crate) open_invitation: String,
}

/// Where the opening system turn has to go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SystemPlace {
    Own,
    FirstUser,
    /// The template puts it there itself, but forgets it unless that turn is the very last.
    LastUser,
}

/// When the template shows the text that came before a call.
#[derive(Clone, Copy)]
pub(crate) struct Preambles {
    pub(crate) alone: bool,
    pub(crate) beside_reasoning: bool,
    /// Once the model has gone on to answer.
    pub(crate) after_answer: bool,
}

impl TemplateAbilities {
    pub(crate) fn of(probe: &Probe, found: &Found, pictures: Option<&PictureTokens>) -> Self {
        let plain = probe.without_tools();
        let shows =
            |probe: &Probe, messages: &[Message], words: &[&str]| in_order(&probe.render(messages), words);
        let system = |role| Message::new(role, SYSTEM);
        let later = |role| Message::new(role, LATER);

        // Where calls can't be shown, results follow a turn of text.
        let calls = found.is_rendered && opens_every_series(probe, found);
        let caller = if calls {
            probe.caller(&[json!({KEYS[0]: VALUES[0]})])
        } else {
            Message::new("assistant", VALUES[0])
        };
        let result = probe.result(0, RESULT);
        let round = [question(), caller.clone(), result.clone()];
        let after_round = |more: &[Message], words: &[&str]| shows(probe, &[&round, more].concat(), words);
        let results = !found.is_taught && after_round(&[], &[RESULT]);

        let system_place = if !shows(&plain, &[system("system"), question()], &[SYSTEM, QUESTION]) {
            SystemPlace::FirstUser
        } else if results && !shows(probe, &[&[system("system")], &round[..]].concat(), &[SYSTEM]) {
            SystemPlace::LastUser
        } else {
            SystemPlace::Own
        };
        let invitation = probe.after_question(&[], true).unwrap_or_default();
        let later_system = shows(
            &plain,
            &[system("system"), question(), answer(), later("system"), question()],
            &[SYSTEM, ANSWER, LATER],
        ) && (!results || keeps_start(probe, &round, later("system")));
        let shows_preamble = |turn: Message, more: &[Message]| {
            let prompt = probe.render(&[&[question(), with_answer(turn), result.clone()], more].concat());
            // Gemma 4's template shows it after the results, as an answer that ends the turn.
            let is_answer = in_order(&prompt, &[RESULT, ANSWER]);
            prompt.contains(ANSWER) && prompt.contains(VALUES[0]) && !is_answer
        };
        let both = probe.caller(&[json!({KEYS[0]: VALUES[0]}), json!({KEYS[0]: VALUES[1]})]);
        Self {
            form: probe.form,
            system: system_place,
            later_system,
            repeats: shows(&plain, &[system("user"), later("user")], &[SYSTEM, LATER])
                && shows(
                    &plain,
                    &[question(), system("assistant"), later("assistant"), question()],
                    &[SYSTEM, LATER],
                ),
            user_after_result: !results || after_round(&[later("user")], &[RESULT, LATER]),
            empty_answers: shows(
                &plain,
                &[question(), Message::new("assistant", ""), later("user")],
                &[LATER],
            ),
            inline_reasoning: !probe.shows_reasoning() && keeps_inline_reasoning(probe, &found.dialect.frame),
            tools: !found.is_taught && probe.render(&[question()]).contains(TOOLS[0]),
            calls,
            several_calls: shows(
                probe,
                &[question(), both, result.clone(), probe.result(1, LATER)],
                &[VALUES[0], VALUES[1], LATER],
            ),
            preambles: Preambles {
                alone: shows_preamble(caller.clone(), &[]),
                beside_reasoning: shows_preamble(with_reasoning(caller.clone()), &[]),
                after_answer: shows_preamble(caller.clone(), &[later("assistant"), question()]),
            },
            results,
            orphan_results: !calls || shows(probe, &[question(), answer(), result.clone()], &[RESULT]),
            extra_results: keeps_start(probe, &round, probe.result(0, LATER)),
            unescapes_results: shows(
                probe,
                &[question(), caller, probe.result(0, ESCAPED_RESULT)],
                &[RESULT],
            ),
            picture_parts: pictures.is_some_and(|tokens| tokens.are_printed_by(&plain)),
            open_invitation: open_invitation(&invitation, &found.dialect.frame),
        }
    }

    /// Less and less to ask of a template that fails: that it show no picture, no tools, no calls, and none of those.
    pub(crate) fn fallbacks(&self) -> Vec<Self> {
        let no_pictures = Self { picture_parts: false, ..self.clone() };
        let plain_turns =
            Self { later_system: false, repeats: false, calls: false, results: false, ..no_pictures.clone() };
        let no_tools = Self { tools: false, ..no_pictures.clone() };
        let rest = [no_tools, plain_turns.clone(), Self { tools: false, ..plain_turns }];
        self.picture_parts.then_some(no_pictures).into_iter().chain(rest).collect()
    }
}

/// Whether the turn shows after the round of a tool, changes nothing before it, and is followed by an invitation.
fn keeps_start(probe: &Probe, round: &[Message], turn: Message) -> bool {
    let before = probe.render(round);
    let after = probe.render(&[round, &[turn]].concat());
    let (Some((start, end)), Some((_, new_end))) = (before.split_once(RESULT), after.split_once(LATER))
    else {
        return false;
    };
    let last_line = |text: &str| text.trim_end().rsplit(['<', '[', '\n']).next().map(str::to_owned);
    let invites = last_line(end) == last_line(new_end)
        || probe.after_question(&[], true).is_some_and(|own| last_line(&own) == last_line(new_end));
    after.starts_with(&[start, RESULT].concat()) && invites
}

fn keeps_inline_reasoning(probe: &Probe, frame: &Frame) -> bool {
    let text = [&frame.reasoning_open, REASONING, &frame.reasoning_close, ANSWER].concat();
    let turn = probe.turn(Message::new("assistant", text)).unwrap_or_default();
    frame.reasons
        && !frame.has_answer_header()
        && turn.contains(REASONING)
        && turn.matches(&frame.reasoning_close).count() == 1
}

/// Some templates write a few words after the opening mark.
fn open_invitation(invitation: &str, frame: &Frame) -> String {
    let opened = invitation.rfind(&frame.reasoning_open).map(|at| invitation[at..].trim_end());
    opened
        .filter(|opened| !opened.contains(&frame.reasoning_close))
        .unwrap_or(&frame.reasoning_open)
        .to_owned()
}

/// DeepSeek's first templates write the markup that opens a series of calls only once in a conversation.
fn opens_every_series(probe: &Probe, found: &Found) -> bool {
    let Some(marker) = found.dialect.series_marker() else { return true };
    let round = [probe.caller(&[json!({})]), probe.result(0, RESULT)];
    let count =
        |rounds: &[Message]| probe.after_question(rounds, true).map(|prompt| prompt.matches(marker).count());
    count(&round) != Some(1) || count(&[round.clone(), round].concat()) != Some(1)
}
