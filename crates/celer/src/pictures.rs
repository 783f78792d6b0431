//! Takes the pictures out of a conversation's messages, and prepares them for the model.

use std::fmt;

use anyhow::{Context, Result, anyhow, ensure};
use celer_chat::{PictureTokens, picture_part};
use celer_core::Tile;
use celer_image::{Image, ImageReader, LaidOut, limits, part};
use serde_json::{Value, json};

use crate::Message;

/// What a model that can see prepares its pictures with.
pub(crate) struct Sight {
    pub(crate) reader: ImageReader,
    /// No prompt that runs has more tokens.
    pub(crate) context: usize,
}

/// Where the pictures of a request may come from, and whose they are.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ImageAccess<'a> {
    /// Gets a picture whose URL is no data URL. By default that is refused, so a message can't make a program read its
    /// own files or its network.
    pub fetch: &'a dyn Fn(&str) -> Result<Image>,
    /// A repeated picture is decoded only once for requests that have the same salt. Give each user their own.
    pub cache_salt: &'a str,
}

impl Default for ImageAccess<'_> {
    fn default() -> Self {
        Self {
            fetch: &|_| Err(anyhow!("its URL is not fetched or opened; send it as a data URL")),
            cache_salt: "",
        }
    }
}

/// The error for a picture that can't be used.
#[derive(Debug)]
#[non_exhaustive]
pub struct BadImage {
    /// Its place among the conversation's pictures, from one.
    pub number: usize,
    /// The `name` that its part has, or else the part's place, such as `messages[1].content[0]`.
    pub name: String,
    pub reason: String,
}

impl fmt::Display for BadImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "image {} (`{}`) can't be used: {}", self.number, self.name, self.reason)
    }
}

impl std::error::Error for BadImage {}

/// A picture that is ready for a prompt.
pub(crate) struct Picture {
    /// What stands for it there.
    pub(crate) text: String,
    /// There are none for a picture that lies past the end of the context, so that the prompt can only be counted.
    pub(crate) tiles: Vec<Tile>,
}

/// A part of a message that is a picture.
struct Slot<'a> {
    part: &'a mut Value,
    number: usize,
    name: String,
    /// A client can't take back what a tool has returned, so that must never end a conversation.
    is_from_tool: bool,
}

impl Sight {
    pub(crate) fn tokens(&self) -> PictureTokens {
        let celer_core::Markup { placeholder, marker, around_marker } = self.reader.markup().clone();
        PictureTokens { placeholder, marker, around_marker }
    }
}

/// Leaves a bare part of type `image` for each picture that it gives. Without a `sight`, there is why the model has none.
///
/// Every picture is held to the limits before any is decoded.
pub(crate) fn take(
    messages: &mut [Message],
    sight: Result<&Sight, &str>,
    access: ImageAccess,
) -> Result<Vec<Picture>> {
    let mut totals = Totals::default();
    let mut accepted = Vec::new();
    for mut slot in slots(messages) {
        let opened = sight.map_err(|reason| anyhow!("{reason}")).and_then(|sight| {
            let image = totals.admit(|| open(slot.part, access))?;
            Ok((sight, sight.reader.lay_out(image)))
        });
        if let Some((sight, picture)) = slot.settle(opened)? {
            accepted.push((slot, sight, picture));
        }
    }

    let (mut pictures, mut tokens) = (Vec::new(), 0);
    for (mut slot, Sight { reader, context }, picture) in accepted {
        let fits = tokens + picture.tokens < *context;
        let tiles = if fits { reader.tiles(&picture, access.cache_salt) } else { Ok(Vec::new()) };
        if let Some(tiles) = slot.settle(tiles)? {
            let LaidOut { layout, tokens: own_tokens, .. } = picture;
            pictures.push(Picture { text: layout.text, tiles });
            tokens += own_tokens;
        }
    }
    Ok(pictures)
}

fn slots(messages: &mut [Message]) -> Vec<Slot<'_>> {
    let (mut slots, mut follows_tool) = (Vec::new(), false);
    for (index, message) in messages.iter_mut().enumerate() {
        let is_tool = ["tool", "function"].contains(&message.role());
        // Where a result can't hold a picture, agents send it in a user's turn straight after.
        let is_from_tool = is_tool || (follows_tool && message.role() == "user");
        follows_tool = is_tool;
        let parts = message.parts_mut().iter_mut();
        for (place, part) in parts.enumerate().filter(|(_, part)| part::is_picture(part)) {
            let name = part["name"]
                .as_str()
                .map_or_else(|| format!("messages[{index}].content[{place}]"), str::to_owned);
            slots.push(Slot { part, number: slots.len() + 1, name, is_from_tool });
        }
    }
    slots
}

fn open(part: &Value, access: ImageAccess) -> Result<Image> {
    let source = part::source(part).context("send it as a data URL")?;
    if part::is_data_url(&source) { Image::from_data_url(&source) } else { (access.fetch)(&source) }
}

impl Slot<'_> {
    /// Passes on the result of a stage. If that failed for a tool's picture, the part becomes a text that says why.
    fn settle<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        celer_allowance::check()?;
        *self.part = picture_part();
        match result {
            Ok(value) => Ok(Some(value)),
            Err(reason) if self.is_from_tool => {
                *self.part = json!({"type": "text", "text": format!("[image left out: {reason:#}.]")});
                Ok(None)
            }
            Err(reason) => {
                Err(BadImage { number: self.number, name: self.name.clone(), reason: format!("{reason:#}") }
                    .into())
            }
        }
    }
}

/// What the pictures of a request come to so far.
#[derive(Default)]
struct Totals {
    pictures: usize,
    pixels: u64,
}

impl Totals {
    fn admit(&mut self, open: impl FnOnce() -> Result<Image>) -> Result<Image> {
        ensure!(
            self.pictures < limits::PICTURES,
            "a request may have no more than {} pictures",
            limits::PICTURES
        );
        self.pictures += 1;
        let image = open()?;
        let (width, height) = image.dimensions();
        let pixels = self.pixels + (width * height) as u64;
        ensure!(
            pixels <= limits::TOTAL_PIXELS,
            "the pictures of a request may have no more than {} million pixels together",
            limits::TOTAL_PIXELS / 1_000_000
        );
        self.pixels = pixels;
        Ok(image)
    }
}
