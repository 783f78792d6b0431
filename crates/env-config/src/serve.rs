//! The variables that stand for the flags of `celer serve`.
//!
//! The command parses their values as it parses its flags, so only a switch is judged here.

use std::ffi::OsString;

use crate::parser::Parser;
use crate::values::Values;
use crate::variable::{Effect, Read, Section, Stability, Variable};

const PREFIX: &str = "CELER_";
const SWITCH: Parser = Parser::Switch { unset: None };

/// A flag that the environment gives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FlagSetting {
    pub variable: &'static str,
    /// Its long name, without the dashes in front.
    pub flag: String,
    /// One for each time that the flag is given. A switch has none.
    pub values: Vec<OsString>,
}

macro_rules! flags {
    ($($name:ident: $flag:literal, $parser:expr;)*) => {
        pub(crate) const VARIABLES: &[Variable] = &[$(Variable {
            name: stringify!($name),
            section: Section::SERVER,
            stability: Stability::Stable,
            read: Read::Start,
            default: "the flag's",
            purpose: concat!("Stands for `", $flag, "` in `celer serve`."),
            parser: $parser,
            effect: Effect::Sets("serve_flags"),
        },)*];
    };
}

flags! {
    CELER_MODEL: "--model", Parser::FlagList;
    CELER_MODEL_MEMORY: "--model-memory", Parser::Flag;
    CELER_HOST: "--host", Parser::Flag;
    CELER_PORT: "--port", Parser::Port;
    CELER_ALIAS: "--alias", Parser::FlagList;
    CELER_API_KEY_FILE: "--api-key-file", Parser::Path;
    CELER_ALLOW_ORIGIN: "--allow-origin", Parser::FlagList;
    CELER_ALLOW_IMAGE_HOST: "--allow-image-host", Parser::FlagList;
    CELER_PARALLEL: "--parallel", Parser::Flag;
    CELER_QUEUE: "--queue", Parser::Flag;
    CELER_MAX_TOKENS: "--max-tokens", Parser::Flag;
    CELER_REQUEST_MEMORY: "--request-memory", Parser::Flag;
    CELER_DRAIN_TIMEOUT: "--drain-timeout", Parser::Flag;
    CELER_LOG_FORMAT: "--log-format", Parser::Flag;
    CELER_TEMP: "--temp", Parser::Flag;
    CELER_TOP_K: "--top-k", Parser::Flag;
    CELER_TOP_P: "--top-p", Parser::Flag;
    CELER_MIN_P: "--min-p", Parser::Flag;
    CELER_REPETITION_PENALTY: "--repetition-penalty", Parser::Flag;
    CELER_PRESENCE_PENALTY: "--presence-penalty", Parser::Flag;
    CELER_FREQUENCY_PENALTY: "--frequency-penalty", Parser::Flag;
    CELER_LOGIT_BIAS: "--logit-bias", Parser::FlagList;
    CELER_SEED: "--seed", Parser::Flag;
    CELER_IMAGE_TOKENS: "--image-tokens", Parser::Flag;
    CELER_NO_DRAFT: "--no-draft", SWITCH;
    CELER_PROMPT_LOOKUP: "--prompt-lookup", SWITCH;
    CELER_DRAFT_MODEL: "--draft-model", Parser::Path;
    CELER_DRAFT_QUANTIZE: "--draft-quantize", Parser::Flag;
    CELER_TASK: "--task", Parser::Flag;
    CELER_CTX_SIZE: "--ctx-size", Parser::Flag;
    CELER_KV_MEMORY: "--kv-memory", Parser::Flag;
    CELER_KV_CACHE: "--kv-cache", Parser::Flag;
    CELER_CHAT_TEMPLATE: "--chat-template", Parser::Path;
    CELER_MMPROJ: "--mmproj", Parser::Path;
    CELER_ADAPTER: "--adapter", Parser::FlagList;
    CELER_QUANTIZE: "--quantize", Parser::Flag;
    CELER_SYNTHETIC: "--synthetic", SWITCH;
    CELER_DETERMINISTIC: "--deterministic", SWITCH;
    CELER_BACKEND: "--backend", Parser::Flag;
    CELER_THREADS: "--threads", Parser::Flag;
    CELER_PRECISION: "--precision", Parser::Flag;
    CELER_NO_FUSE: "--no-fuse", SWITCH;
}

pub(crate) fn resolve(values: &Values) -> Vec<FlagSetting> {
    let setting = |variable: &Variable| {
        let given = match variable.parser {
            Parser::Switch { .. } => values.is_on(variable).then(Vec::new)?,
            Parser::Path => vec![values.path(variable)?.into()],
            Parser::FlagList => {
                let items = values.text(variable)?.split(',').map(str::trim).filter(|item| !item.is_empty());
                Some(Vec::from_iter(items.map(|item| values.with_home(item.as_ref()).into())))
                    .filter(|items| !items.is_empty())?
            }
            _ => vec![values.text(variable)?.into()],
        };
        let flag = variable.name[PREFIX.len()..].to_ascii_lowercase().replace('_', "-");
        Some(FlagSetting { variable: variable.name, flag, values: given })
    };
    VARIABLES.iter().filter_map(setting).collect()
}
