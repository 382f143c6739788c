//! A client's image file as pixels, within limits that are checked before any is decoded.

use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, RgbImage};
use numaserve_chat::image_refused as refused;
use numaserve_protocol::{ErrorDetail, MOST_IMAGE_PIXELS};

const MOST_SIDE: u32 = 8192;
/// A projector would scale a thinner image to nothing.
const MOST_ELONGATION: u32 = 200;

/// Upright, and over white where it is transparent.
pub(crate) fn decode(index: usize, file: &str) -> Result<RgbImage, ErrorDetail> {
    let bytes = BASE64_STANDARD.decode(file).map_err(|_| refused(index, "is not valid base64"))?;
    let broken = |error| match error {
        ImageError::Unsupported(_) => {
            refused(index, "is not a PNG, JPEG, GIF or WebP file of a kind that can be read")
        }
        ImageError::Limits(_) => refused(index, "takes too much memory to decode; scale it down"),
        error => refused(index, format_args!("is broken ({:.200})", error.to_string())),
    };
    check_webp(&bytes).map_err(|problem| refused(index, problem))?;
    let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().expect("memory can be read");
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(4 * MOST_IMAGE_PIXELS);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(broken)?;
    let (width, height) = decoder.dimensions();
    check_sides(width, height).map_err(|problem| refused(index, problem))?;
    let orientation = decoder.orientation().map_err(broken)?;
    let mut seen = over_white(DynamicImage::from_decoder(decoder).map_err(broken)?);
    seen.apply_orientation(orientation);
    Ok(seen.into_rgb8())
}

pub(crate) fn scaled(image: RgbImage, [width, height]: [u32; 2]) -> RgbImage {
    if image.dimensions() == (width, height) {
        image
    } else {
        image::imageops::thumbnail(&image, width, height)
    }
}

fn check_sides(width: u32, height: u32) -> Result<(), String> {
    let limit = if u64::from(width) * u64::from(height) > MOST_IMAGE_PIXELS || width.max(height) > MOST_SIDE {
        format!("the limit is {MOST_IMAGE_PIXELS} in all and {MOST_SIDE} on a side; scale it down")
    } else if width.max(height).max(1) > MOST_ELONGATION * width.min(height) {
        format!("one side may be at most {MOST_ELONGATION} times the other; pad it")
    } else {
        return Ok(());
    };
    Err(format!("has {width} by {height} pixels, but {limit}"))
}

/// The WebP decoder heeds no limit, and allocates what a chunk claims before it checks the claim.
fn check_webp(file: &[u8]) -> Result<(), String> {
    let mut rest = file.strip_prefix(b"RIFF").and_then(|rest| rest.get(8..)).unwrap_or_default();
    while let Some((&[kind @ .., a, b, c, d], after)) = rest.split_first_chunk::<8>() {
        let length = u32::from_le_bytes([a, b, c, d]) as usize;
        let side = |low, high| u32::from(u16::from_le_bytes([low, high]) & 0x3fff);
        match (&kind, after.get(..length).ok_or("is broken (it is cut short)")?) {
            (b"ANMF", _) => return Err("is an animated WebP; send one frame".into()),
            (b"VP8 ", &[_, _, _, _, _, _, a, b, c, d, ..]) => check_sides(side(a, b), side(c, d))?,
            _ => {}
        }
        rest = after.get(length.next_multiple_of(2)..).unwrap_or_default();
    }
    Ok(())
}

fn over_white(image: DynamicImage) -> DynamicImage {
    if !image.color().has_alpha() {
        return image.into_rgb8().into();
    }
    let mut image = image.into_rgba8();
    for image::Rgba([colours @ .., alpha]) in image.pixels_mut() {
        let darkness = |colour: u8| u16::from(255 - colour) * u16::from(*alpha) / 255;
        *colours = colours.map(|colour| 255 - darkness(colour).to_le_bytes()[0]);
    }
    DynamicImage::from(image).into_rgb8().into()
}
