//! Embeds sentences with a BERT model, every layer of which runs on warpsmith's kernels.

mod bert;
mod config;
mod tokens;
mod weights;

use anyhow::{Context, Result, ensure};
use bert::Bert;
use clap::{Parser, ValueEnum};
use config::Config;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use tokens::Tokenizer;
use warpsmith::{Float, Stream, bf16, f16};
use warpsmith_demos::model_files::{CONFIG, TOKENIZER, WEIGHTS};
use warpsmith_demos::{DeviceOption, hub, report};
use weights::Weights;

/// The most sentences in one padded batch, which bounds the memory for attention scores.
const BATCH: usize = 32;

const FILES: hub::Files = hub::Files {
    required: &[CONFIG, TOKENIZER, WEIGHTS],
    optional: &[tokens::SETTINGS_FILE, config::MODULES_FILE, config::POOLING_FILE],
};

/// Embeds sentences with a BERT model, and prints how similar they are
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    device: DeviceOption,
    /// The type of the weights and activations
    #[arg(long, value_enum, default_value = "f32")]
    dtype: Precision,
    /// A model on the Hugging Face hub, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, value_name = "NAME_OR_DIR", default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// Print only the vectors, as a JSON array
    #[arg(long)]
    json: bool,
    /// One argument each
    #[arg(required = true, value_name = "SENTENCE")]
    sentences: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    F16,
    Bf16,
}

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(report, |()| ExitCode::SUCCESS)
}

fn run(Options { device, dtype, model, json, sentences }: &Options) -> Result<()> {
    for (number, sentence) in (1..).zip(sentences) {
        ensure!(!sentence.trim().is_empty(), "sentence {number} is empty");
    }
    let stream = device.open()?.stream()?;
    let folder = hub::folder_of(model, FILES)?;
    let vectors = match dtype {
        Precision::F32 => embed::<f32>(&stream, &folder, sentences),
        Precision::F16 => embed::<f16>(&stream, &folder, sentences),
        Precision::Bf16 => embed::<bf16>(&stream, &folder, sentences),
    };
    let vectors = vectors.with_context(|| model.clone())?;
    let text = if *json { serde_json::to_string(&vectors)? } else { similarity_table(sentences, &vectors) };
    writeln!(io::stdout(), "{text}").context("cannot print")
}

/// A vector of unit length for each sentence.
fn embed<T: Float>(stream: &Stream, folder: &Path, sentences: &[String]) -> Result<Vec<Vec<f32>>> {
    let config = Config::read(folder)?;
    let bert = Bert::<T>::load(&config, &Weights::read(stream, folder)?)?;
    let tokenizer = Tokenizer::read(folder, bert.limits())?;
    let tokens = tokenizer.encode(sentences)?;

    let mut vectors = Vec::new();
    for batch in tokens.chunks(BATCH) {
        let embeddings = stream.download(&bert.embed(stream, batch)?)?;
        ensure!(embeddings.iter().all(|value| value.is_finite()), "the result is not finite in {}", T::DTYPE);
        vectors.extend(embeddings.chunks(config.hidden_size).map(<[f32]>::to_vec));
    }
    Ok(vectors)
}

/// The cosine of every pair.
fn similarity_table(sentences: &[String], vectors: &[Vec<f32>]) -> String {
    const SHOWN_CHARACTERS: usize = 60;
    let cosine = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let heading: String = (1..=vectors.len()).map(|number| format!("{number:>7}")).collect();
    let rows = (1..).zip(sentences).zip(vectors).map(|((number, sentence), vector)| {
        let cosines: String = vectors.iter().map(|other| format!("{:7.3}", cosine(vector, other))).collect();
        let line = sentence.replace(char::is_control, " ");
        let ellipsis = if line.chars().count() > SHOWN_CHARACTERS { "..." } else { "" };
        format!("\n{number:>3}{cosines}  {line:.SHOWN_CHARACTERS$}{ellipsis}")
    });
    format!("   {heading}{}", rows.collect::<String>())
}
