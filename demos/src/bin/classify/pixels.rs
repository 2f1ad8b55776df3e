//! From an image file to the network's input, as the model's preprocessor says.

use anyhow::{Context, Result, ensure};
use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageReader, Limits, RgbImage};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::Path;
use warpsmith::Float;
use warpsmith_demos::model_files::{Object, expect_values, read_json, typed};

pub const PREPROCESSOR: &str = "preprocessor_config.json";
/// Its `image_processor`, if it has one, comes before that.
pub const PROCESSOR: &str = "processor_config.json";
pub const CHANNELS: usize = 3;

/// From this size on an image is stretched to a square, and not cropped.
const STRETCHED_FROM: u32 = 384;
/// Resizing a sliver by its short side could otherwise take any amount of memory.
const MOST_PIXELS: u64 = 1 << 26;
/// Pillow's numbers for its filters.
const BILINEAR: u32 = 2;
const BICUBIC: u32 = 3;

/// With the channels last.
pub struct Pixels<T> {
    pub size: [usize; 2],
    pub values: Vec<T>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a number, or an object with `shortest_edge` alone"
)]
enum Size {
    Side(u32),
    Edge { shortest_edge: u32 },
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected a number, or one for each of three channels")]
enum PerChannel {
    Same(f64),
    Each([f64; CHANNELS]),
}

impl PerChannel {
    fn all(self) -> [f64; CHANNELS] {
        match self {
            Self::Same(value) => [value; CHANNELS],
            Self::Each(values) => values,
        }
    }
}

#[derive(Deserialize)]
#[serde(default)]
pub struct Preprocessor {
    do_resize: bool,
    size: Size,
    crop_pct: f64,
    resample: u32,
    do_rescale: bool,
    rescale_factor: f64,
    do_normalize: bool,
    image_mean: PerChannel,
    image_std: PerChannel,
}

impl Default for Preprocessor {
    /// That of `ConvNextImageProcessor`, which `transformers` has for ResNets.
    fn default() -> Self {
        Self {
            do_resize: true,
            size: Size::Side(384),
            crop_pct: 0.875,
            resample: BICUBIC,
            do_rescale: true,
            rescale_factor: 1.0 / 255.0,
            do_normalize: true,
            image_mean: PerChannel::Same(0.5),
            image_std: PerChannel::Same(0.5),
        }
    }
}

impl Preprocessor {
    pub fn read(folder: &Path) -> Result<Self> {
        if let Some(json) =
            read_json::<Object>(folder, PROCESSOR)?.and_then(|mut all| all.remove("image_processor"))
        {
            return Self::from_json(&json).context(PROCESSOR);
        }
        let json: Object =
            read_json(folder, PREPROCESSOR)?.with_context(|| format!("{PREPROCESSOR} is missing"))?;
        Self::from_json(&json.into()).context(PREPROCESSOR)
    }

    pub fn load<T: Float>(&self, file: &Path) -> Result<Pixels<T>> {
        let reader = ImageReader::open(file)?.with_guessed_format()?;
        let image = decode(reader).context("cannot be read as a JPEG or PNG image")?;
        let image = if self.do_resize { self.resize(&image)? } else { image };
        let scale = if self.do_rescale { self.rescale_factor } else { 1.0 };
        let [mean, deviation] = if self.do_normalize {
            [self.image_mean.all(), self.image_std.all()]
        } else {
            [[0.0; CHANNELS], [1.0; CHANNELS]]
        };
        let values = image.iter().zip((0..CHANNELS).cycle()).map(|(&value, channel)| {
            T::from_f64((f64::from(value) * scale - mean[channel]) / deviation[channel])
        });
        Ok(Pixels { size: [image.height() as usize, image.width() as usize], values: values.collect() })
    }

    fn from_json(json: &Value) -> Result<Self> {
        let implemented = [
            (
                "image_processor_type",
                json!(["ConvNextImageProcessor", "ConvNextImageProcessorFast", "ConvNextImageProcessorPil"]),
            ),
            ("feature_extractor_type", json!(["ConvNextFeatureExtractor"])),
            ("resample", json!([BICUBIC, BILINEAR])),
            ("do_center_crop", json!([false, null])),
            ("do_pad", json!([false, null])),
            ("default_to_square", json!([false, null])),
            ("auto_map", json!([null, {}])),
        ];
        expect_values(json, &implemented)?;
        let found @ Self { crop_pct, image_std, .. } = typed(json)?;
        ensure!(found.side() > 0, "size must be above 0");
        ensure!(
            crop_pct > 0.0 && crop_pct <= 1.0,
            "crop_pct is {crop_pct}, and must be above 0 and at most 1"
        );
        ensure!(!image_std.all().contains(&0.0), "image_std must not be 0");
        Ok(found)
    }

    fn side(&self) -> u32 {
        let (Size::Side(side) | Size::Edge { shortest_edge: side }) = self.size;
        side
    }

    fn resize(&self, image: &RgbImage) -> Result<RgbImage> {
        let (side, shortest) = (self.side(), image.width().min(image.height()));
        let [width, height] = [image.width(), image.height()].map(|length| match side {
            STRETCHED_FROM.. => side,
            _ => ((f64::from(side) / self.crop_pct).floor() * f64::from(length) / f64::from(shortest)) as u32,
        });
        ensure!(
            u64::from(width) * u64::from(height.max(image.height())) <= MOST_PIXELS,
            "it would be resized to {width} x {height} pixels, which is too large"
        );
        let filter = if self.resample == BILINEAR { FilterType::Triangle } else { FilterType::CatmullRom };
        // One axis at a time, since Pillow and torchvision round to bytes in between.
        let resized =
            imageops::resize(&imageops::resize(image, width, image.height(), filter), width, height, filter);
        Ok(imageops::crop_imm(&resized, (width - side) / 2, (height - side) / 2, side, side).to_image())
    }
}

/// Turned upright, and without any transparency.
fn decode(reader: ImageReader<std::io::BufReader<std::fs::File>>) -> Result<RgbImage> {
    let mut decoder = reader.into_decoder()?;
    Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}
