//! The settings that are one of a few words.

/// Declares an enum together with the word that selects each variant.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$variant_meta])* $variant,)* }

        impl $name {
            pub(crate) const NAMES: &[&str] = &[$($word),*];

            /// The word that selects it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }

            pub(crate) fn named(word: &str) -> Option<Self> {
                match word {
                    $($word => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

words! {
    /// A set of SIMD instructions.
    CpuLevel {
        Portable = "portable",
        Avx2 = "avx2",
        Avx512 = "avx512",
        Neon = "neon",
    }
}

words! {
    /// How much is logged. The names are those that `tracing`'s `LevelFilter` parses.
    #[derive(Default, PartialOrd, Ord)]
    LogLevel {
        Off = "off",
        Error = "error",
        Warn = "warn",
        #[default]
        Info = "info",
        Debug = "debug",
        Trace = "trace",
    }
}
