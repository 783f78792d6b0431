//! Pictures as people really have them, and damaged ones.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use celer_image::{Image, part};
use image::{GrayAlphaImage, ImageBuffer, ImageFormat, LumaA, Rgb, RgbImage, Rgba};
use serde_json::json;

use crate::{corners, picture, pictures, refusal, saved};

const COLOURS: [[u8; 3]; 4] = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255; 3]];
const GREYS: [[u8; 3]; 4] = [[0; 3], [85; 3], [170; 3], [255; 3]];
/// What a lossy format may change in a flat colour.
const LOSS: u8 = 6;

fn shows(found: [[u8; 3]; 4], expected: [[u8; 3]; 4]) -> bool {
    found.as_flattened().iter().zip(expected.as_flattened()).all(|(a, b)| a.abs_diff(*b) <= LOSS)
}

/// Each file's name, its bytes and its corners.
fn every_file() -> Vec<(String, Vec<u8>, [[u8; 3]; 4])> {
    let names =
        fs::read_dir(pictures()).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    Vec::from_iter(names.map(|name| {
        let (bytes, expected) = (picture(&name), if name.starts_with("grey") { GREYS } else { COLOURS });
        (name, bytes, expected)
    }))
}

#[test]
fn every_way_of_saving_a_picture_gives_it_upright_and_over_white() {
    let files = every_file();
    assert_eq!(files.len(), 27);
    for (name, bytes, expected) in files {
        assert_eq!(Image::from_bytes(&*bytes).unwrap().dimensions(), (48, 32), "{name}");
        let found = corners(&bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(shows(found, expected), "{name} gives {found:?}");
    }
}

#[test]
fn what_is_half_clear_is_half_white_at_any_depth() {
    let deep = ImageBuffer::from_pixel(9, 9, Rgba([u16::MAX, 0, 0, u16::MAX / 2 + 1]));
    assert_eq!(corners(&saved(deep, ImageFormat::Png)).unwrap(), [[255, 127, 127]; 4]);
    let grey = GrayAlphaImage::from_pixel(9, 9, LumaA([0, 128]));
    assert_eq!(corners(&saved(grey, ImageFormat::Png)).unwrap(), [[127; 3]; 4]);
}

#[test]
fn a_single_pixel_and_a_long_strip_are_pictures() {
    for (width, height) in [(1, 1), (2, 70_000), (70_000, 1)] {
        let strip = RgbImage::from_pixel(width, height, Rgb([10, 120, 250]));
        let found = corners(&saved(strip, ImageFormat::Png)).unwrap();
        assert!(shows(found, [[10, 120, 250]; 4]), "{width} x {height} gives {found:?}");
    }
}

#[test]
fn a_jpeg_may_have_padding_between_its_headers_and_a_film_after_its_end() {
    let plain = picture("plain.jpg");
    let tables = plain.windows(2).position(|marker| marker == [0xFF, 0xDB]).unwrap();
    let padded = [&plain[..tables], &[0; 9], &plain[tables..], b"\0\0\0\x18ftypmp42\xFF\xDA"].concat();
    assert!(shows(corners(&padded).unwrap(), COLOURS));
}

#[test]
fn a_file_that_is_cut_short_is_refused_unless_it_has_all_of_its_picture() {
    for (name, bytes, _) in every_file() {
        let whole = crate::tile(&crate::new_reader(), &bytes, "").unwrap().patches;
        for length in (0..bytes.len()).step_by(3) {
            if let Ok(cut) = crate::tile(&crate::new_reader(), &bytes[..length], "") {
                assert!(cut.patches == whole, "{length} bytes of {name} give another picture");
            }
        }
    }
    let plain = picture("plain.jpg");
    assert!(refusal(corners(&plain[..plain.len() - 30])).starts_with("its file is damaged or cut short"));
}

#[test]
fn other_kinds_of_file_are_told_the_formats() {
    for bytes in [&b""[..], b"<svg/>", b"BM\0\0\0\0\0\0", b"%PDF-1.7", b"\0\0\0\x18ftypheic"] {
        assert_eq!(refusal(Image::from_bytes(bytes)), "it is not a PNG, JPEG, WebP or GIF file");
    }
}

#[test]
fn a_data_url_may_claim_any_type_and_break_its_lines() {
    let bytes = picture("plain.jpg");
    let data = STANDARD.encode(&bytes);
    let right = format!("data:image/jpeg;base64,{data}");
    for url in [
        right.clone(),
        format!("data:image/png;base64,{data}"),
        format!("DATA:application/octet-stream;charset=utf-8;BASE64,{data}"),
        format!("data:;base64,{}\r\n{}\n", &data[..76], &data[76..]),
        format!("data:;base64,{}", STANDARD_NO_PAD.encode(&bytes)),
    ] {
        assert_eq!(Image::from_data_url(&url).unwrap().to_data_url(), right);
    }
    assert!(refusal(Image::from_data_url("data:image/png,abc")).contains("must be in base64"));
    assert!(refusal(Image::from_data_url("data:image/png;base64,a*c=")).contains("not valid base64"));
}

#[test]
fn every_spelling_of_a_part_gives_its_source() {
    const URL: &str = "data:;base64,AAAA";
    for part in [
        part::new(URL.into()),
        json!({"type": "image_url", "image_url": URL}),
        json!({"type": "input_image", "image_url": URL}),
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}),
        json!({"type": "image", "source": {"type": "url", "url": URL}}),
        json!({"type": "image", "image": URL}),
    ] {
        assert!(part::is_picture(&part));
        assert_eq!(part::source(&part).unwrap(), URL, "{part}");
    }
    let by_id = json!({"type": "input_image", "file_id": "file-1"});
    assert_eq!(refusal(part::source(&by_id)), "it has neither a URL nor data");
}
