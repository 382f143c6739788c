//! A message's content: text, and images that come with the request. We fetch no URL for a client.

use std::cell::RefCell;

use numaserve_protocol::{Images, unguessable_digits};

use super::{Fields, MOST_MESSAGES};
use crate::error::ApiError;

const MOST_IMAGES: usize = 32;
const MOST_IMAGE_BYTES: usize = 10 << 20;

/// Gathers the images of all messages.
#[derive(Default)]
pub(super) struct Gallery(RefCell<Images>);

impl Gallery {
    pub(super) fn into_images(self) -> Images {
        self.0.into_inner()
    }

    /// Parts of text that follow each other are joined by a line break.
    pub(super) fn content(&self, message: &mut Fields) -> Result<Option<String>, ApiError> {
        if !message.is_list("content") {
            return message.take("content", "a string or a list of parts");
        }
        let joined = |parts: Vec<(bool, String)>| {
            let runs = parts.chunk_by(|(a_is_text, _), (b_is_text, _)| *a_is_text && *b_is_text);
            runs.map(|run| Vec::from_iter(run.iter().map(|(_, text)| text.as_str())).join("\n")).collect()
        };
        Ok(message.list("content", 0..=MOST_MESSAGES, |part| self.part(part))?.map(joined))
    }

    /// Says first whether it is text.
    fn part(&self, part: &mut Fields) -> Result<(bool, String), ApiError> {
        const KINDS: &str = "`text` or `image_url`";
        part.ignore(&["cache_control"]);
        match part.require::<String>("type", KINDS)?.as_str() {
            kind @ ("text" | "refusal") => Ok((true, part.require(kind, "a string")?)),
            "image_url" => {
                let place = part.object("image_url", |image| self.image(image))?;
                Ok((
                    false,
                    place.ok_or_else(|| {
                        part.invalid("image_url", "is missing: give an object with a `url`")
                    })?,
                ))
            }
            _ => Err(part.invalid(
                "type",
                format_args!("must be {KINDS}: this server takes no other kind of content"),
            )),
        }
    }

    fn image(&self, image: &mut Fields) -> Result<String, ApiError> {
        [r#""auto""#, r#""high""#].into_iter().for_each(|detail| image.ignore_if("detail", detail));
        image.refuse("detail", "must be `auto` or `high`; for less detail, scale the image down")?;
        let (url, mut images) = (image.require::<String>("url", "a data URL")?, self.0.borrow_mut());
        let is_data = |head: &str| head.starts_with("data:") && head.ends_with(";base64");
        let Some((_, file)) = url.split_once(',').filter(|(head, _)| is_data(&head.to_ascii_lowercase()))
        else {
            return Err(image.invalid(
                "url",
                "must be a data URL, as in `data:image/png;base64,...`: this server fetches nothing",
            ));
        };
        // `base64` breaks its lines unless told not to.
        let file = String::from_iter(file.split_ascii_whitespace());
        if file.len() / 4 * 3 > MOST_IMAGE_BYTES {
            let complaint =
                format!("holds an image over the limit of {} MiB; scale it down", MOST_IMAGE_BYTES >> 20);
            return Err(image.invalid("url", complaint));
        } else if images.files.len() == MOST_IMAGES {
            return Err(
                image.invalid("url", format_args!("is an image too many: a request may have {MOST_IMAGES}"))
            );
        } else if images.files.is_empty() {
            images.mark = format!("y{}y", unguessable_digits());
        }
        images.files.push(file);
        Ok(images.place(images.files.len() - 1))
    }
}
