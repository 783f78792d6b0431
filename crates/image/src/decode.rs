//! From a file's bytes to upright pixels of red, green and blue, at a byte each.

use std::fmt::Display;
use std::io::Cursor;

use anyhow::{Context, Result, anyhow, ensure};
use celer_core::Size;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage, Rgba};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::limits;

const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];
/// The most that a decoder keeps for each pixel beside its result. A progressive JPEG needs it for its coefficients.
const WORKING_BYTES_PER_PIXEL: u64 = 6;

#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub(crate) format: ImageFormat,
    /// Once it is upright.
    pub(crate) size: Size,
    orientation: Orientation,
}

/// Reads what a file says of itself, and checks that against the limits.
pub(crate) fn header(bytes: &[u8]) -> Result<Header> {
    let format = image::guess_format(bytes).ok().filter(|format| FORMATS.contains(format));
    let format = format.context("it is not a PNG, JPEG, WebP or GIF file")?;
    ensure!(
        format != ImageFormat::WebP || is_whole_webp(bytes),
        damaged("its header says that it is longer")
    );
    let mut decoder = decoder(bytes, format)?;
    let (width, height) = decoder.dimensions();
    ensure!(width > 0 && height > 0, "it has no pixels");
    ensure!(
        u64::from(width) * u64::from(height) <= limits::PIXELS && width.max(height) <= limits::SIDE_PIXELS,
        "it has {width} x {height} pixels, over the limit of {} million in all or {} on a side",
        limits::PIXELS / 1_000_000,
        limits::SIDE_PIXELS
    );
    // Viewers show a picture whose metadata is damaged as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let (width, height) = if lies_on_its_side(orientation) { (height, width) } else { (width, height) };
    Ok(Header { format, size: Size { width: width as usize, height: height as usize }, orientation })
}

/// The pixels of a file that has this header. An animation gives its first frame.
pub(crate) fn pixels(bytes: &[u8], header: Header) -> Result<RgbImage> {
    let decoder = decoder(bytes, header.format)?;
    let working_bytes = (header.size.width * header.size.height) as u64 * WORKING_BYTES_PER_PIXEL;
    celer_allowance::afford((decoder.total_bytes() + working_bytes) as usize + bytes.len())?;
    let mut picture = DynamicImage::from(match header.format {
        ImageFormat::Jpeg => jpeg_pixels(bytes, decoder.dimensions()).map_err(damaged)?,
        _ => over_white(DynamicImage::from_decoder(decoder).map_err(damaged)?),
    });
    picture.apply_orientation(header.orientation);
    Ok(picture.into_rgb8())
}

/// `image` would fill whatever a JPEG lacks with grey, and the model would describe that. So its decoder is called here.
fn jpeg_pixels(bytes: &[u8], (width, height): (u32, u32)) -> Result<RgbImage, DecodeErrors> {
    let options = DecoderOptions::default().set_max_width(width as usize).set_max_height(height as usize);
    // Cameras write headers that bend the standard, so only the scans after those are held to it.
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
    decoder.decode_headers()?;
    decoder.set_options(options.set_strict_mode(true).jpeg_set_out_colorspace(ColorSpace::RGB));
    let mut picture = RgbImage::new(width, height);
    decoder.decode_into(&mut picture)?;
    Ok(picture)
}

fn decoder(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder> {
    ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(damaged)
}

fn damaged(error: impl Display) -> anyhow::Error {
    anyhow!("its file is damaged or cut short ({})", error.to_string().trim())
}

/// The decoder does not miss the end of a file, which is where its orientation is.
fn is_whole_webp(bytes: &[u8]) -> bool {
    let length_and_rest = bytes.strip_prefix(b"RIFF").and_then(<[u8]>::split_first_chunk);
    length_and_rest.is_some_and(|(&length, rest)| u32::from_le_bytes(length) as usize <= rest.len())
}

fn lies_on_its_side(orientation: Orientation) -> bool {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH)
}

/// Many transparent pictures are black underneath, so dropping their alpha would hide what they show.
fn over_white(picture: DynamicImage) -> RgbImage {
    const FULL: u16 = u8::MAX as u16;
    if !picture.has_alpha() {
        return picture.into_rgb8();
    }
    let picture = picture.into_rgba8();
    RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let Rgba([red, green, blue, alpha]) = picture[(x, y)];
        let darkness = |value: u8| ((FULL - u16::from(value)) * u16::from(alpha) + FULL / 2) / FULL;
        Rgb([red, green, blue].map(|value| (FULL - darkness(value)) as u8))
    })
}
