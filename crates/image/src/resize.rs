//! Resizes as Pillow and torchvision do: in 8 bits, with a kernel that widens as the picture shrinks.

use anyhow::Result;
use celer_core::{Filter, Size};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

/// They round and clip between the pass along the rows and the one along the columns, so the order shows in the result.
/// The resizer would take the two in the other order.
pub(crate) fn resize(picture: &RgbImage, size: Size, filter: Filter) -> Result<RgbImage> {
    let (width, height) = (size.width as u32, size.height as u32);
    let held_rows = 2 * picture.height() as usize + size.height;
    celer_allowance::afford(picture.len() + held_rows * size.width * size_of::<U8x3>())?;
    if width == picture.width() || height == picture.height() {
        return pass(picture, width, height, filter);
    }
    pass(&pass(picture, width, picture.height(), filter)?, width, height, filter)
}

fn pass(picture: &RgbImage, width: u32, height: u32, filter: Filter) -> Result<RgbImage> {
    let algorithm = match filter {
        Filter::Nearest => ResizeAlg::Nearest,
        Filter::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
        Filter::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
        Filter::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
    };
    let mut resized = RgbImage::new(width, height);
    Resizer::new().resize_typed(
        &TypedImageRef::<U8x3>::from_buffer(picture.width(), picture.height(), picture)?,
        &mut TypedImage::from_buffer(width, height, &mut resized)?,
        &ResizeOptions::new().resize_alg(algorithm),
    )?;
    Ok(resized)
}
