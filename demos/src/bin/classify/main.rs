//! Classifies images with a ResNet, every layer of which runs on warpsmith's kernels.

mod config;
mod pixels;
mod resnet;
mod weights;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use config::Config;
use pixels::{PREPROCESSOR, PROCESSOR, Pixels, Preprocessor};
use resnet::ResNet;
use serde_json::json;
use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use warpsmith::{Float, Stream, Tensor, bf16, f16};
use warpsmith_demos::hub::{Files, folder_of};
use warpsmith_demos::model_files::{ADAPTER, CONFIG, WEIGHTS};
use warpsmith_demos::{DeviceOption, Precision, note, report};

const LABELS_SHOWN: usize = 5;
const TIMED_REPLAYS: u32 = 20;

/// Prints the five likeliest labels of each image
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    device: DeviceOption,
    /// The type of the weights and activations
    #[arg(long, value_enum, default_value = "f32")]
    dtype: Precision,
    /// A model on the Hugging Face hub, or a folder with config.json, preprocessor_config.json and model.safetensors
    #[arg(long, value_name = "NAME_OR_DIR", default_value = "microsoft/resnet-50")]
    model: String,
    /// The most images in one pass
    #[arg(long, default_value = "32")]
    batch: NonZero<usize>,
    /// Print a line of JSON for each image, with all its logits
    #[arg(long)]
    json: bool,
    /// Replay each pass as a graph, and print its time on stderr
    #[arg(long)]
    time: bool,
    /// JPEG or PNG files
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let run = match options.dtype {
        Precision::F32 => run::<f32>,
        Precision::F16 => run::<f16>,
        Precision::Bf16 => run::<bf16>,
    };
    run(&options).unwrap_or_else(report)
}

/// Fails at the end if a file was not an image.
fn run<T: Float>(options: &Options) -> Result<ExitCode> {
    let stream = options.device.open()?.stream()?;
    let files = Files { required: &[CONFIG, WEIGHTS], optional: &[PREPROCESSOR, PROCESSOR, ADAPTER] };
    let folder = folder_of(&options.model, files)?;
    let load = || {
        let (config, preprocessor) = (Config::read(&folder)?, Preprocessor::read(&folder)?);
        anyhow::Ok((ResNet::<T>::load(&stream, &config, &folder)?, config, preprocessor))
    };
    let (model, config, preprocessor) = load().with_context(|| options.model.clone())?;

    let mut status = ExitCode::SUCCESS;
    for files in options.files.chunks(options.batch.get()) {
        let mut images = Vec::new();
        for file in files {
            match preprocessor.load::<T>(file).with_context(|| file.display().to_string()) {
                Ok(pixels) => images.push((file, pixels)),
                Err(error) => status = report(error),
            }
        }
        for batch in images.chunk_by(|(_, a), (_, b)| a.size == b.size) {
            let logits = logits(&stream, &model, batch, options.time)?;
            for ((file, _), logits) in batch.iter().zip(logits.chunks(config.labels.len())) {
                writeln!(io::stdout(), "{}", describe(file, logits, &config, options.json))
                    .context("cannot print")?;
            }
        }
    }
    Ok(status)
}

fn logits<T: Float>(
    stream: &Stream,
    model: &ResNet<T>,
    batch: &[(&PathBuf, Pixels<T>)],
    is_timed: bool,
) -> Result<Vec<f32>> {
    let [height, width] = batch[0].1.size;
    let values = Vec::from_iter(batch.iter().flat_map(|(_, pixels)| pixels.values.iter().copied()));
    let images = stream.upload(&values, [batch.len(), height, width, pixels::CHANNELS])?;
    let logits = if is_timed { timed(stream, model, &images)? } else { model.forward(stream, &images)? };
    let logits = stream.download(&logits)?;
    ensure!(logits.iter().all(|logit| logit.is_finite()), "the result is not finite in {}", T::DTYPE);
    Ok(logits)
}

fn timed<T: Float>(stream: &Stream, model: &ResNet<T>, images: &Tensor<T>) -> Result<Tensor<f32>> {
    let (graph, logits) = stream.capture(|| model.forward(stream, images))?;
    let replay =
        || (0..TIMED_REPLAYS).try_for_each(|_| graph.replay(stream)).and_then(|()| stream.record_event());
    let (warm, end) = (replay()?, replay()?);
    end.synchronize()?;
    let milliseconds = (end.elapsed_since(&warm)? / TIMED_REPLAYS).as_secs_f64() * 1e3;
    note(format!("A batch of {} takes {milliseconds:.3} ms", images.shape()[0]));
    Ok(logits)
}

fn describe(file: &Path, logits: &[f32], config: &Config, as_json: bool) -> String {
    let mut order = Vec::from_iter(0..logits.len());
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let (file, scores) = (file.display().to_string(), config.scores(logits));
    let likeliest = order.into_iter().take(LABELS_SHOWN).map(|class| (&config.labels[class], scores[class]));
    if as_json {
        let labels = Vec::from_iter(likeliest.map(|(label, score)| json!({"label": label, "score": score})));
        return json!({"file": file, "labels": labels, "logits": logits}).to_string();
    }
    likeliest.fold(file, |text, (label, score)| format!("{text}\n  {:5.1}%  {label}", 100.0 * score))
}
