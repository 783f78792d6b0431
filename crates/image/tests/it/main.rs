//! Tests of what becomes of people's files. The reference checkpoints check each family's sizes and resizing.

mod files;
mod limits;
mod reader;

use std::fs;
use std::io::Cursor;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use celer_core::ops::Normalization;
use celer_core::{Filter, Layout, Markup, Processor, Size, Tile, Tiling, Tower};
use celer_image::{Image, ImageReader};
use image::{DynamicImage, ImageFormat};

/// The tokens on each side of a tile. Each is one pixel.
const SIDE: usize = 8;

struct OneSquare;

impl Tiling for OneSquare {
    fn tile_tokens(&self) -> RangeInclusive<usize> {
        SIDE * SIDE..=SIDE * SIDE
    }

    fn layout(&self, _: Size, _: usize) -> Layout {
        Layout::whole(Size::square(SIDE), String::new())
    }
}

fn new_reader() -> ImageReader {
    let processor = Processor {
        normalization: Normalization { mean: [0.0; 3], deviation: [1.0; 3] },
        filter: Filter::Bilinear,
        markup: Markup::default(),
        tiling: Arc::new(OneSquare),
    };
    ImageReader::new(processor, Tower::new(1, 1, 0), SIDE * SIDE)
}

fn tile(reader: &ImageReader, bytes: &[u8], salt: &str) -> Result<Tile> {
    Ok(reader.tiles(&reader.lay_out(Image::from_bytes(bytes)?), salt)?.remove(0))
}

/// The colour near each corner of a file's picture, by rows.
fn corners(bytes: &[u8]) -> Result<[[u8; 3]; 4]> {
    let patches = tile(&new_reader(), bytes, "")?.patches;
    Ok([(1, 1), (1, SIDE - 2), (SIDE - 2, 1), (SIDE - 2, SIDE - 2)].map(|(row, column)| {
        let [red, green, blue, _] = patches[row * SIDE + column].to_le_bytes();
        [red, green, blue]
    }))
}

/// `make_pictures.py` says what these show.
fn pictures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/pictures")
}

fn picture(name: &str) -> Vec<u8> {
    fs::read(pictures().join(name)).unwrap()
}

fn saved(picture: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    picture.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn refusal<T: std::fmt::Debug>(result: Result<T>) -> String {
    format!("{:#}", result.unwrap_err())
}
