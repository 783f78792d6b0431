//! What is declared about each variable, and the macro that declares it.

use crate::parser::Parser;

/// One environment variable. The help, the manual's tables and the checks are all made from these.
#[derive(Clone, Copy, Debug)]
pub struct Variable {
    pub name: &'static str,
    pub section: Section,
    pub stability: Stability,
    pub read: Read,
    /// What holds when it is unset, as Markdown.
    pub default: &'static str,
    /// What it is for, as Markdown.
    pub purpose: &'static str,
    pub parser: Parser,
    pub effect: Effect,
}

impl Variable {
    /// The values that it accepts, as Markdown.
    pub fn values(&self) -> String {
        self.parser.values()
    }

    /// The field that it acts on, unless it has no effect.
    pub fn field(&self) -> Option<&'static str> {
        match self.effect {
            Effect::Sets(field) => Some(field),
            Effect::None(_) => None,
        }
    }
}

/// What setting a variable does.
#[derive(Clone, Copy, Debug)]
pub enum Effect {
    /// It decides this field, perhaps together with other variables. The field is one of the shared settings, such
    /// as `hub.cache`, or one of its backend's.
    Sets(&'static str),
    /// The name is only recognised. Setting it earns a warning that gives this reason.
    None(&'static str),
}

/// A section of the manual and of `celer env`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Section {
    pub title: &'static str,
    /// Its part of the section, where that has several.
    pub subtitle: Option<&'static str>,
    /// Lower numbers come first, and equal ones in the order of their declarations. celer's own are below 100.
    pub order: u32,
}

impl Section {
    pub const GENERAL: Self = Self { title: "General", subtitle: None, order: 10 };
    pub const SERVER: Self = Self { title: "Server", subtitle: None, order: 15 };
    pub const FUSION: Self = Self { title: "Fused kernels", subtitle: None, order: 20 };
    pub const CPU: Self = Self { title: "CPU backend", subtitle: None, order: 30 };
    pub const HUB: Self = Self { title: "Hugging Face", subtitle: None, order: 50 };
    pub const OLLAMA: Self = Self { title: "Ollama", subtitle: None, order: 55 };
    pub const PROXY: Self = Self { title: "Proxy", subtitle: None, order: 60 };
}

/// How far a deployment may rely on a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stability {
    Stable,
    /// For A/B runs; what it steers may change in any release.
    Tuning,
    /// For tests and bisecting; it may change in any release.
    Debug,
    /// It turns on something that has not been shown to help.
    Experimental,
}

/// When a variable's value is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Read {
    /// Once, as the command starts.
    Start,
    /// At each model load.
    Load,
    Never,
}

/// Makes a constant of each declaration, named as its variable is, and the list of them all as `VARIABLES`.
/// [`BackendSettings`](crate::BackendSettings) has an example.
#[macro_export]
macro_rules! variables {
    ($(
        $section:expr => {
            $($name:ident: $stability:ident, $read:ident { $($field:ident: $value:expr,)* })*
        }
    )*) => {
        $($(
            #[allow(non_upper_case_globals, reason = "some variables have lower-case names")]
            pub(crate) const $name: $crate::Variable = $crate::Variable {
                name: stringify!($name),
                section: $section,
                stability: $crate::Stability::$stability,
                read: $crate::Read::$read,
                $($field: $value,)*
            };
        )*)*

        pub(crate) const VARIABLES: &[$crate::Variable] = &[$($($name,)*)*];
    };
}
