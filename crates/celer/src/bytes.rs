//! Sizes as people read them.

use std::fmt;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// A number of bytes, which displays in binary units, such as `1.5 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
        let amount = self.0 as f64 / 1024_f64.powi(power as i32);
        let decimals = if power == 0 { 0 } else { 1 };
        write!(f, "{amount:.decimals$} {}", UNITS[power])
    }
}
