//! `Model::generate_all`.

use celer::{BadPrompt, Conversation, Model, Prompt};

use crate::{options, tiny};

fn text(text: String) -> Prompt {
    Prompt::Text { text, format: None }
}

#[test]
fn replies_share_full_steps_and_come_back_in_order() {
    let mut options = options();
    options.sequences = 100;
    let model = Model::load_with(tiny("llama"), options).unwrap();
    let mut options = model.reply_options();
    (options.max_tokens, options.ignore_eos) = (8, true);
    (options.sampling.temperature, options.sampling.seed) = (2.0, Some(1));
    let prompts = (0..300).map(|number| match number {
        7 => Prompt::Chat(Conversation::user("Hi")),
        _ => text(number.to_string()),
    });

    let turns = model.generate_all(prompts.clone(), &options).unwrap();
    let steps = model.stats().steps;
    assert!(steps < 300, "{steps} steps, where one reply after another would take 2,400");
    assert_eq!(turns.len(), 300);
    for (prompt, turn) in prompts.zip(turns).step_by(7) {
        assert_eq!(turn.unwrap().text, model.reply_to(prompt, &options).unwrap().into_turn().unwrap().text);
    }
}

#[test]
fn a_bad_prompt_is_named_before_any_reply_starts() {
    let model = Model::load_with(tiny("llama"), options()).unwrap();
    let prompts = (0..200).map(|index| text("word ".repeat(if index == 199 { 999 } else { 1 })));
    let error = model.generate_all(prompts, &model.reply_options()).unwrap_err();
    assert_eq!(error.downcast_ref::<BadPrompt>().map(|bad| bad.index), Some(199));
    assert_eq!(model.stats().steps, 0);
}
