//! What the writers of GPTQ files do to zero points.
//!
//! The format's first version stores each zero point less one, and a zero point of 0 has no such code.
//! Writers differ in what they make of it, and only the config tells which of them wrote a file.

use anyhow::Result;
use celer_core::Config;
use serde_json::Value;

/// What GPTQModel before 7.0 subtracts from each three words of 3-bit zero points. They were meant to have a
/// one in each field, but put a 4 in those of the first word and a 2 in those of the third.
const THREE_BIT_CONSTANTS: [u32; 3] = [0x2492_4924, 0x9249_2492, 0x4924_9249];

/// The development version of GPTQModel during which those constants were dropped.
const AMBIGUOUS_GPTQMODEL: Version = Version { major: 6, minor: 1 };
const FIRST_FIELDWISE_GPTQMODEL: Version = Version { major: 7, minor: 0 };

/// The first releases of AutoRound that add up the shifted fields, under its own label and under GPTQ's. A
/// field of -1 then borrows from the next, just as when a constant is subtracted from the whole word.
const FIRST_SUMMING_AUTO_ROUND: Version = Version { major: 0, minor: 6 };
const FIRST_SUMMING_AUTO_ROUND_AS_GPTQ: Version = Version { major: 0, minor: 13 };

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Version {
    major: u32,
    minor: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    /// Zero points are stored as they are.
    Plain,
    /// Each field holds its zero point less one, wrapped around. AutoGPTQ lets the sign of a -1 run over the
    /// rest of its word. That can't be undone, and its own loader reads those fields in this way too.
    Fields,
    /// A constant was subtracted from each whole word, so a zero point of 0 borrowed from its neighbour.
    Words,
}

impl Encoding {
    pub(super) const ALL: [Self; 3] = [Self::Plain, Self::Fields, Self::Words];

    /// What to add to the stored word at `index`, before its fields are taken apart.
    pub(super) fn word_addend(self, bits: usize, index: usize) -> u32 {
        match self {
            Self::Words if bits == 3 => THREE_BIT_CONSTANTS[index % 3],
            // This has a one in each field, such as 0x1111_1111 for four bits.
            Self::Words => u32::MAX / ((1 << bits) - 1),
            Self::Plain | Self::Fields => 0,
        }
    }

    /// What to add to each field afterwards.
    pub(super) fn field_addend(self) -> u8 {
        u8::from(self == Self::Fields)
    }
}

/// The encodings that one program uses.
#[derive(Clone, Copy)]
pub(super) struct Writer {
    usual: Encoding,
    /// Three-bit fields straddle words, and so have code of their own. This is `None` if the version does not
    /// tell.
    three_bit: Option<Encoding>,
}

impl Writer {
    pub(super) const PLAIN: Self = Self { usual: Encoding::Plain, three_bit: Some(Encoding::Plain) };
    const FIELDWISE: Self = Self { usual: Encoding::Fields, three_bit: Some(Encoding::Fields) };

    /// The writer of a file in the first version of the format. One that does not name itself is taken for
    /// AutoGPTQ, which optimum also used before GPTQModel.
    pub(super) fn of_gptq(section: &Config) -> Result<Self> {
        let Some(version) = gptqmodel_version(section)? else {
            return Self::auto_round(section, FIRST_SUMMING_AUTO_ROUND_AS_GPTQ);
        };
        let three_bit = match parse_version(&version) {
            None | Some(AMBIGUOUS_GPTQMODEL) => None,
            Some(version) if version >= FIRST_FIELDWISE_GPTQMODEL => Some(Encoding::Fields),
            Some(_) => Some(Encoding::Words),
        };
        Ok(Self { usual: Encoding::Words, three_bit })
    }

    /// The writer of a file that has AutoRound's label and the first version of the format.
    pub(super) fn of_auto_round(section: &Config) -> Result<Self> {
        Self::auto_round(section, FIRST_SUMMING_AUTO_ROUND)
    }

    fn auto_round(section: &Config, first_summing: Version) -> Result<Self> {
        let version = section.optional::<String>("autoround_version")?;
        let sums = version.as_deref().and_then(parse_version).is_some_and(|known| known >= first_summing);
        Ok(if sums { Self { usual: Encoding::Words, ..Self::FIELDWISE } } else { Self::FIELDWISE })
    }

    pub(super) fn encoding(self, bits: usize) -> Option<Encoding> {
        if bits == 3 { self.three_bit } else { Some(self.usual) }
    }
}

/// `meta.quantizer` holds one `name:version` or a list of them. Early releases name themselves in
/// `meta.packer` when another program chose the codes.
fn gptqmodel_version(section: &Config) -> Result<Option<String>> {
    let meta = section.section("meta")?.unwrap_or_default();
    let mut programs = Vec::new();
    for key in ["quantizer", "packer"] {
        match meta.optional(key)? {
            Some(Value::Array(several)) => programs.extend(several),
            one => programs.extend(one),
        }
    }
    for program in programs.iter().filter_map(Value::as_str) {
        let (name, version) = program.split_once(':').unwrap_or((program, ""));
        if name.eq_ignore_ascii_case("gptqmodel") {
            return Ok(Some(version.to_owned()));
        }
    }
    Ok(None)
}

fn parse_version(text: &str) -> Option<Version> {
    let mut parts = text.trim_start_matches('v').split(['.', '-', '+']);
    let major = parts.next()?.parse().ok()?;
    let minor = parts.next()?.parse().ok()?;
    Some(Version { major, minor })
}
