//! Generates text with a Llama, Qwen3, Qwen3-MoE or Gemma 2 model, for many requests at once.

mod batch;
mod config;
mod engine;
mod layers;
mod loader;
mod model;
mod printer;
mod quantization;
mod sampling;
mod text;
mod weights;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Parser, ValueEnum};
use config::Config;
use engine::{Engine, Limits, Request};
use model::Model;
use printer::Printer;
use quantization::Rounding;
use sampling::{GENERATION_CONFIG, Sampling};
use std::num::ParseIntError;
use std::process::ExitCode;
use std::time::Instant;
use text::Text;
use warpsmith::{Float, Generator, Stream, bf16, f16};
use warpsmith_demos::hub::{Files, folder_of};
use warpsmith_demos::model_files::{ADAPTER, CONFIG, QUANTIZATION, TOKENIZER};
use warpsmith_demos::tokenizer_files::AMENDMENTS;
use warpsmith_demos::{DeviceOption, note, report};
use weights::Weights;

/// Generates text with a Llama, Qwen3, Qwen3-MoE or Gemma 2 model, and prints each request's answer in their order
#[derive(Parser)]
#[command(group(ArgGroup::new("requests").required(true).args(["prompts", "ids"])))]
struct Options {
    #[command(flatten)]
    device: DeviceOption,
    /// A model on the Hugging Face hub, or a folder with its files
    #[arg(long, value_name = "NAME_OR_DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The type of the weights and activations [default: the model's]
    #[arg(long, value_enum)]
    dtype: Option<Precision>,
    /// Round a 16-bit model's layers as they load, but for its embeddings, head and routers
    #[arg(long, value_enum)]
    quantize: Option<Rounding>,
    #[command(flatten)]
    sampling: sampling::Flags,
    /// That of the first request. Each further one has the next
    #[arg(long, default_value = "0")]
    seed: u64,
    #[command(flatten)]
    limits: Limits,
    /// Give each request the same answer whatever runs beside it, and however its prompt is cut
    #[arg(long)]
    batch_invariant: bool,
    /// A system message for the chat template
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "ids"])]
    system: Option<String>,
    /// Continue each prompt as it is, with no chat template
    #[arg(long)]
    raw: bool,
    /// Print a JSON object for each request, with its new tokens
    #[arg(long)]
    json: bool,
    /// Add each new token's logits to it
    #[arg(long, requires = "json")]
    logits: bool,
    /// Print the time of the first token, and the device's median time for each size of step
    #[arg(long)]
    timing: bool,
    /// Read only the config, to time a model of its sizes
    #[arg(long)]
    random_weights: bool,
    /// A request as token ids, which needs no tokenizer. Give it once for each
    #[arg(long, value_name = "1,2,3", value_parser = parse_ids)]
    ids: Vec<Ids>,
    /// One argument for each request
    #[arg(value_name = "PROMPT")]
    prompts: Vec<String>,
}

type Ids = Vec<u32>;

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F16,
    Bf16,
}

fn parse_ids(list: &str) -> Result<Ids, ParseIntError> {
    list.split(',').map(|id| id.trim().parse()).collect()
}

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(report, |()| ExitCode::SUCCESS)
}

fn run(options: &Options) -> Result<()> {
    let stream = options.device.open()?.stream()?;
    let optional =
        [&[GENERATION_CONFIG, weights::INDEX, ADAPTER, TOKENIZER, text::TEMPLATE][..], &AMENDMENTS].concat();
    let folder = folder_of(&options.model, Files { required: &[CONFIG], optional: &optional })?;
    let in_model = || options.model.clone();
    let config = Config::read(&folder).with_context(in_model)?;
    ensure!(
        options.quantize.is_none() || config.quantization.is_none(),
        "{}: --quantize is for a 16-bit model, and {CONFIG} has a {QUANTIZATION}",
        options.model
    );
    let sampling = Sampling::read(&folder, &config.json, options.sampling).with_context(in_model)?;
    sampling.check(&stream).with_context(|| format!("a flag, or {GENERATION_CONFIG}"))?;
    let generate = match options.dtype.map_or_else(|| precision_of(&config), Ok).with_context(in_model)? {
        Precision::F16 => generate::<f16>,
        Precision::Bf16 => generate::<bf16>,
    };
    let text = options
        .ids
        .is_empty()
        .then(|| Text::read(&folder, &config.json))
        .transpose()
        .with_context(in_model)?;
    let requests = requests(options, &config, &sampling, text.as_ref())?;
    let printer = Printer::new(text.as_ref().map(|text| &text.tokenizer), options.json);
    if options.random_weights {
        return generate(
            &stream,
            options,
            &config,
            &sampling,
            Weights::Random(Generator::new(&stream, 0)?),
            requests,
            printer,
        );
    }
    // The weights are fetched last, when nothing else is left to refuse.
    let names = weights::file_names(&folder).with_context(in_model)?;
    let required = Vec::from_iter([CONFIG].into_iter().chain(names.iter().map(String::as_str)));
    let files = weights::map(&folder_of(&options.model, Files { required: &required, optional: &optional })?)
        .with_context(in_model)?;
    generate(
        &stream,
        options,
        &config,
        &sampling,
        Weights::stored(&files).with_context(in_model)?,
        requests,
        printer,
    )
}

fn precision_of(config: &Config) -> Result<Precision> {
    let key = if config.json["dtype"].is_null() { "torch_dtype" } else { "dtype" };
    match &config.json[key] {
        dtype if dtype == "float16" => Ok(Precision::F16),
        dtype if dtype == "bfloat16" || dtype.is_null() => Ok(Precision::Bf16),
        other => bail!("{CONFIG}: the {key} {other} is not implemented: choose --dtype bf16 or f16"),
    }
}

fn requests(
    options: &Options,
    config: &Config,
    sampling: &Sampling,
    text: Option<&Text>,
) -> Result<Vec<Request>> {
    let encode = |text: &Text| {
        options
            .prompts
            .iter()
            .map(|prompt| text.encode(prompt, options.system.as_deref(), options.raw))
            .collect()
    };
    let (words, positions) = (config.vocab_size.get(), config.max_position_embeddings);
    let request = |(index, ids): (u64, Ids)| {
        let (number, len) = (index + 1, ids.len());
        let tokens = sampling.tokens(len).with_context(|| format!("request {number}"))?;
        ensure!(len > 0, "request {number} has no tokens");
        ensure!(
            len <= positions,
            "request {number} has {len} tokens, and max_position_embeddings is {positions}"
        );
        if let Some(id) = ids.iter().find(|&&id| id as usize >= words) {
            bail!("request {number} has the id {id}, and vocab_size is {words}");
        }
        // The last token needs no position.
        let room = (positions - len).saturating_add(1);
        if tokens > room {
            note(format!(
                "warning: request {number} ends after {room} tokens at most, since max_position_embeddings is {positions}"
            ));
        }
        Ok(Request::new(
            ids,
            len.saturating_add(tokens.min(room)),
            options.seed.wrapping_add(index),
            options.logits,
        ))
    };
    (0..).zip(text.map_or(Ok(options.ids.clone()), encode)?).map(request).collect()
}

fn generate<T: Float>(
    stream: &Stream,
    options: &Options,
    config: &Config,
    sampling: &Sampling,
    weights: Weights,
    requests: Vec<Request>,
    mut printer: Printer,
) -> Result<()> {
    let model = Model::<T>::load(stream, config, weights, options.quantize, options.batch_invariant)
        .with_context(|| options.model.clone())?;
    stream.synchronize()?;
    let (start, mut first_token) = (Instant::now(), None);
    let mut engine = Engine::new(stream, &model, sampling, options.limits, requests)?;
    while engine.step()? {
        let has_begun = engine.requests.iter().any(|request| request.ids.len() > request.prompt);
        first_token = first_token.or(has_begun.then(|| start.elapsed()));
        printer.print(&engine.requests)?;
    }
    printer.print(&engine.requests)?;
    if options.timing {
        first_token.iter().for_each(|time| note(format!("first token: {:.3} s", time.as_secs_f64())));
        for ([tokens, sequences], times) in &mut engine.times {
            times.sort();
            let median = times[times.len() / 2].as_secs_f64() * 1e3;
            note(format!(
                "{tokens} tokens of {sequences} requests: {median:.4} ms, the median of {} steps",
                times.len()
            ));
        }
    }
    Ok(())
}
