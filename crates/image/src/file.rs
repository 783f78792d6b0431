//! A picture as its file has it.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};

use crate::decode::{self, Header};
use crate::limits;

/// The bytes of a PNG, JPEG, WebP or GIF file, whose header has been read and found to be within the limits.
#[derive(Clone)]
pub struct Image {
    pub(crate) bytes: Vec<u8>,
    pub(crate) header: Header,
}

impl Image {
    /// The bytes themselves show the format.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let bytes = bytes.into();
        check_length(bytes.len())?;
        Ok(Self { header: decode::header(&bytes)?, bytes })
    }

    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let image = File::open(path).map_err(Into::into).and_then(Self::read);
        image.with_context(|| format!("the picture {} can't be used", path.display()))
    }

    /// Reads no more of `source` than a file may have.
    pub fn read(source: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        source.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Self::from_bytes(bytes)
    }

    /// Reads `data:image/png;base64,…`, whatever type it claims.
    pub fn from_data_url(url: &str) -> Result<Self> {
        let (claims, data) = url.split_once(',').context("its data URL has no comma before the data")?;
        ensure!(claims.to_ascii_lowercase().ends_with("base64"), "its data URL must be in base64");
        // Many encoders break their lines.
        let symbols = || data.bytes().filter(|symbol| !symbol.is_ascii_whitespace());
        let count = symbols().count();
        check_length((count * 3 / 4).saturating_sub(2))?;
        celer_allowance::spend(count * 3 / 4)?;
        celer_allowance::afford(count)?;
        let bytes = STANDARD_PAD_INDIFFERENT.decode(Vec::from_iter(symbols()));
        Self::from_bytes(bytes.map_err(|error| anyhow!("its data is not valid base64: {error}"))?)
    }

    pub fn to_data_url(&self) -> String {
        let mut url = format!("data:{};base64,", self.header.format.to_mime_type());
        STANDARD.encode_string(&self.bytes, &mut url);
        url
    }

    pub fn file_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Its width and its height in pixels, once it is turned upright.
    pub fn dimensions(&self) -> (usize, usize) {
        (self.header.size.width, self.header.size.height)
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (width, height) = self.dimensions();
        write!(f, "a picture of {width} x {height} pixels")
    }
}

fn check_length(bytes: usize) -> Result<()> {
    ensure!(bytes <= limits::FILE_BYTES, "its file is over the limit of {} MiB", limits::FILE_BYTES >> 20);
    Ok(())
}
