//! How thorough a run of the suite is.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    /// Small shapes, for tests and emulators. It still reaches every op and kind of format.
    Quick,
    /// The shapes of real models as well.
    #[default]
    Full,
}
