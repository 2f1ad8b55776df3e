//! Embeds sentences with a BERT model, every layer of which runs on warpsmith's kernels.

mod bert;
mod config;
mod pipeline;
mod pooling;
mod similarity;
mod text_settings;
mod tokens;
mod weights;

use anyhow::{Context, Result, ensure};
use bert::Bert;
use clap::Parser;
use config::Config;
use pipeline::Pipeline;
use std::io::{self, Write};
use std::process::ExitCode;
use tokens::Tokenizer;
use warpsmith::{Float, Stream, bf16, f16};
use warpsmith_demos::{DeviceOption, Precision, report};
use weights::Weights;

/// The most sentences in one padded batch, which bounds the memory for attention scores.
const BATCH: usize = 32;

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

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(report, |()| ExitCode::SUCCESS)
}

fn run(Options { device, dtype, model, json, sentences }: &Options) -> Result<()> {
    let stream = device.open()?.stream()?;
    let pipeline = Pipeline::open(model)?;
    let vectors = match dtype {
        Precision::F32 => embed::<f32>(&stream, &pipeline, sentences),
        Precision::F16 => embed::<f16>(&stream, &pipeline, sentences),
        Precision::Bf16 => embed::<bf16>(&stream, &pipeline, sentences),
    };
    let vectors = vectors.with_context(|| model.clone())?;
    let text =
        if *json { serde_json::to_string(&vectors)? } else { pipeline.similarity.table(sentences, &vectors) };
    writeln!(io::stdout(), "{text}").context("cannot print")
}

/// A vector for each sentence.
fn embed<T: Float>(stream: &Stream, pipeline: &Pipeline, sentences: &[String]) -> Result<Vec<Vec<f32>>> {
    let Pipeline { encoder, prompt, pooling, dimensions, .. } = pipeline;
    let config = Config::read(encoder)?;
    let bert = Bert::<T>::load(&config, Weights::read(stream, encoder)?)?;
    let tokenizer = Tokenizer::read(encoder, &config, bert.limits())?;
    let tokens = tokenizer.encode(prompt, sentences)?;
    let prompt_length = tokenizer.prompt_length(prompt)?;

    let mut vectors = Vec::new();
    for batch in tokens.chunks(BATCH) {
        let pooled = pooling.pool(stream, &bert.encode(stream, batch)?, batch, prompt_length)?;
        let embeddings = stream.download(&pooled)?;
        ensure!(embeddings.iter().all(|value| value.is_finite()), "the result is not finite in {}", T::DTYPE);
        let kept = config.hidden_size.min(*dimensions);
        vectors.extend(embeddings.chunks(config.hidden_size).map(|vector| vector[..kept].to_vec()));
    }
    Ok(vectors)
}
