//! Has the model that the first argument names call a tool, and then answer from the result.

use celer::serde_json::{self, Value, json};
use celer::{Conversation, Format, Model, ToolChoice};

fn main() -> celer::Result<()> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-360M-Instruct".into());
    let model = Model::load(name)?;

    let mut conversation = Conversation::user("Is it sunny or rainy in Oslo?");
    let parameters =
        json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    conversation.add_tool("weather", "Gives the current weather in a city.", parameters);
    conversation.tool_choice = ToolChoice::Named("weather".into());

    let turn = model.chat(&conversation)?.into_turn()?;
    conversation.push_turn(&turn);
    for call in &turn.tool_calls {
        println!("{}({})", call.name, call.arguments);
        let arguments: Value = serde_json::from_str(&call.arguments)?;
        conversation.push("tool", format!("It is raining in {}, and 9 degrees.", arguments["city"]));
    }

    conversation.tool_choice = ToolChoice::None;
    conversation.format = Some(Format::Choice(vec!["It is sunny.".into(), "It is rainy.".into()]));
    println!("{}", model.chat(&conversation)?.into_turn()?.text);
    Ok(())
}
