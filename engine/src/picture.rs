//! A client's image file as pixels, within limits that are checked before any is decoded.

use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, RgbImage};
use numaserve_protocol::ErrorDetail;

const MOST_SIDE: u32 = 8192;
const MOST_PIXELS: u64 = 4096 * 4096;
/// The most memory that one image takes as it is decoded, turned, and copied by the projector.
pub(crate) const MOST_DECODING_BYTES: u64 = 12 * MOST_PIXELS;

pub(crate) fn refused(index: usize, problem: impl std::fmt::Display) -> ErrorDetail {
    ErrorDetail::invalid(format!("image {} {problem}", index + 1))
        .with_param("messages")
        .with_code("invalid_image")
}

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
    let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().expect("memory can be read");
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(4 * MOST_PIXELS);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(broken)?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    if pixels == 0 || pixels > MOST_PIXELS || width.max(height) > MOST_SIDE {
        let limits = format!("the limit is {MOST_PIXELS} in all and {MOST_SIDE} on a side; scale it down");
        return Err(refused(index, format_args!("has {width} by {height} pixels, but {limits}")));
    }
    let orientation = decoder.orientation().map_err(broken)?;
    let mut seen = over_white(DynamicImage::from_decoder(decoder).map_err(broken)?);
    seen.apply_orientation(orientation);
    Ok(seen.into_rgb8())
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
