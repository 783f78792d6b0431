//! The picture with which each of a benchmark's prompts starts.

use std::path::Path;

use anyhow::Result;
use celer::{Image, ImageReader, Loader};
use celer_engine::Request;

pub(super) struct Picture {
    image: Image,
    reader: ImageReader,
}

impl Picture {
    pub(super) fn open(path: &Path, loader: &Loader) -> Result<Self> {
        let reader = loader.image_reader()?;
        // Every request decodes it anew, as it would a picture of its own.
        reader.limit_cache(0);
        Ok(Self { image: Image::open(path)?, reader })
    }

    pub(super) fn tokens(&self) -> usize {
        self.reader.lay_out(self.image.clone()).tokens
    }

    /// Puts it before the request's tokens, none of which may then be a placeholder.
    pub(super) fn add_to(&self, request: &mut Request) -> Result<()> {
        let (picture, placeholder) =
            (self.reader.lay_out(self.image.clone()), self.reader.tower().placeholder);
        request.tiles = self.reader.tiles(&picture, "")?;
        let text = request.prompt.iter().map(|&token| if token == placeholder { token ^ 1 } else { token });
        request.prompt = std::iter::repeat_n(placeholder, picture.tokens).chain(text).collect();
        Ok(())
    }
}
