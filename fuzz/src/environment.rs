//! Environment variables.

use arbitrary::{Arbitrary, Unstructured};
use celer_env_config::{Settings, VARIABLES};

use crate::edit::{edit_text, repeat};

const WORDS: &[&str] = &[
    "0",
    "1",
    "32",
    "2147483648",
    "-",
    "+",
    " ",
    "\r",
    "on",
    "off",
    "true",
    "avx2",
    "debug",
    "sm_80",
    "gfx942",
    "gfx11-generic",
    ":xnack+",
    ";",
    "~",
    "/",
    "https://",
    "_",
];

/// One variable and its value.
#[derive(Debug)]
pub struct Environment(String, String);

impl Arbitrary<'_> for Environment {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        let mut name = u.choose(&VARIABLES)?.name.to_owned();
        let mut value = String::new();
        repeat(u, |u| edit_text(if u.ratio(1, 16)? { &mut name } else { &mut value }, WORDS, u))?;
        Ok(Self(name, value))
    }
}

impl Environment {
    /// A refused value is as none, a carriage return after a value means nothing, and a warning is one line.
    pub fn check(&self) -> bool {
        let Self(name, value) = self;
        let environment = celer_env_config::Environment::from_pairs([(name, value)]);
        assert!(environment.warnings().iter().all(|warning| !warning.contains('\n')));
        let settings = Settings::from_pairs([(name, value)]);
        assert_eq!(Settings::from_pairs([(name, format!("{value}\r"))]), settings);
        if environment.values().is_empty() {
            assert_eq!(settings, Settings::default());
        }
        assert_eq!(
            serde_json::to_value(environment.describe()).unwrap().as_array().unwrap().len(),
            VARIABLES.len()
        );
        environment.warnings().is_empty()
    }
}
