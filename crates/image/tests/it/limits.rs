//! Each limit holds before anything is decoded.

use std::io;

use celer_image::{Image, limits};

use crate::{picture, refusal};

/// A small JPEG whose header claims another size.
fn claiming(width: u16, height: u16) -> Vec<u8> {
    const FRAME_HEADER: [u8; 2] = [0xFF, 0xC0];
    let mut bytes = picture("plain.jpg");
    let size = bytes.windows(2).position(|marker| marker == FRAME_HEADER).unwrap() + 5;
    bytes[size..size + 4].copy_from_slice([height, width].map(u16::to_be_bytes).as_flattened());
    bytes
}

#[test]
fn a_phones_picture_is_within_the_pixels_and_a_bomb_is_not() {
    assert_eq!(Image::from_bytes(claiming(8064, 6048)).unwrap().dimensions(), (8064, 6048));
    assert_eq!(
        refusal(Image::from_bytes(claiming(60_000, 60_000))),
        "it has 60000 x 60000 pixels, over the limit of 80 million in all or 100000 on a side"
    );
}

#[test]
fn a_file_is_read_no_further_than_its_limit() {
    assert_eq!(refusal(Image::read(io::repeat(0))), "its file is over the limit of 40 MiB");
    let url = format!("data:;base64,{}", "*".repeat(limits::FILE_BYTES / 3 * 4 + 8));
    assert_eq!(refusal(Image::from_data_url(&url)), "its file is over the limit of 40 MiB");
}
