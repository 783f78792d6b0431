//! What the reader keeps of recent pictures.

use crate::{new_reader, picture, tile};

#[test]
fn a_picture_that_comes_again_is_not_decoded_again() {
    let reader = new_reader();
    let keys =
        ["plain.png", "grey.png", "plain.png"].map(|name| tile(&reader, &picture(name), "").unwrap().key);
    assert_eq!(reader.decoded_pictures(), 2);
    assert_eq!(keys[0], keys[2]);
    assert_ne!(keys[0], keys[1]);
}

#[test]
fn requests_with_different_salts_share_no_picture() {
    let reader = new_reader();
    for salt in ["a", "b", "a"] {
        tile(&reader, &picture("plain.png"), salt).unwrap();
    }
    assert_eq!(reader.decoded_pictures(), 2);
}

#[test]
fn a_full_cache_forgets_the_picture_that_was_used_longest_ago() {
    let reader = new_reader();
    let read = |name| tile(&reader, &picture(name), "").unwrap();
    reader.limit_cache(2 * read("plain.png").bytes());
    for name in ["plain.gif", "plain.png", "grey.png", "plain.png"] {
        read(name);
    }
    assert_eq!(reader.decoded_pictures(), 3);
    read("plain.gif");
    assert_eq!(reader.decoded_pictures(), 4);
}
