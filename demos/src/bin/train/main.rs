//! Trains a GPT-2 on warpsmith's kernels alone. The model is in `gpt2.rs`, and the step in `trainer.rs`.

mod buckets;
mod checkpoint;
mod config;
mod folder;
mod gpt2;
mod layers;
mod model;
mod options;
mod output;
mod parameters;
mod progress;
mod ranks;
mod sample;
mod text;
mod tokenizer;
mod trainer;

use anyhow::{Context, Result, ensure};
use checkpoint::{CHECKPOINT, Checkpoint, Run};
use clap::Parser;
use gpt2::Gpt2;
use model::Model;
use options::{Options, USUAL_STEPS};
use output::Output;
use progress::Progress;
use ranks::Ranks;
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use text::Text;
use tokenizer::Tokenizer;
use trainer::{State, Trainer};
use warpsmith::{Stream, cast};
use warpsmith_demos::model_files::TOKENIZER;
use warpsmith_demos::{note, report};
use warpsmith_nccl::World;

/// The tokens of the text that make the prompt, if none is given.
const USUAL_PROMPT: usize = 10;

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(report, |()| ExitCode::SUCCESS)
}

/// A run, and all that it needs to go on.
struct Job {
    model: Model,
    run: Run,
    text: Text,
    state: State,
    prompt: Vec<u32>,
    /// Only the first rank has one.
    output: Option<Output>,
}

fn run(options: &Options) -> Result<()> {
    let world = World::from_env()?.timeout(Duration::from_secs(options.parallel.rank_timeout.get()));
    let stream =
        &options.device.open_preferring(if world.size() > 1 { world.local_rank() } else { 0 })?.stream()?;
    let ranks = Ranks::join(stream.device(), &world)?;
    let work = || {
        let mut job = prepare(options, stream, &ranks)?;
        if job.state.step < job.run.steps {
            train(options, stream, &ranks, &mut job)?;
        } else if let Some(output) = &mut job.output {
            output.save(stream, &job.model, &job.run, &job.state)?;
        }
        ranks.meet().map(|()| job)
    };
    let Job { model, run, state, prompt, .. } =
        work().inspect_err(|error| ranks.abort(format!("{error:#}")))?;
    drop(ranks);
    if world.rank() == 0 {
        print_sample(options, stream, &model, &state, prompt, run.settings.seed)
    } else {
        Ok(())
    }
}

fn prepare(options: &Options, stream: &Stream, ranks: &Ranks) -> Result<Job> {
    let mut output = if ranks.is_first() { Output::resumed(options)? } else { None };
    // That may have finished a save, which the others are about to read.
    ranks.meet()?;
    let model = Model::open(options)?;
    let (run, text, mut state) = match &options.resume {
        Some(folder) => resume(options, stream, &model, folder, output.as_ref())?,
        None => begin(options, stream, &model, ranks.size)?,
    };
    let prompt = prompt(options, &model, &text)?;
    if state.step < run.steps {
        text.expect_room(run.settings.context)?;
    }
    ranks.expect_same(&json!({
        "model": model.config.sizes(),
        "settings": run.settings,
        "step": state.step,
        "steps": run.steps,
        "text": run.text_fingerprint,
        "bucket": options.parallel.bucket,
    }))?;
    let State { weights, first_moment, second_moment, .. } = &mut state;
    [weights, first_moment, second_moment]
        .into_iter()
        .try_for_each(|flat| ranks.follow_first(stream, flat))?;
    ranks.synchronize(stream)?;
    // Only now, so that bad input leaves no folder behind.
    if output.is_none() && ranks.is_first() {
        output = options.out.as_deref().map(Output::new).transpose()?;
    }
    output.iter().try_for_each(Output::expect_writable)?;
    Ok(Job { model, run, text, state, prompt, output })
}

fn read_text(
    options: &Options,
    model: &Model,
    encode: fn(&Tokenizer, &[u8]) -> Result<Vec<u32>>,
) -> Result<Text> {
    let encode = |contents: &[u8]| model.accept(encode(&model.tokenizer, contents)?);
    let tokens = match &options.text {
        Some(path) => {
            let read = || encode(&fs::read(path)?);
            read().with_context(|| path.display().to_string())?
        }
        None => encode(text::BUILT_IN.as_bytes()).context("the built-in text")?,
    };
    Ok(Text { tokens })
}

fn prompt(options: &Options, model: &Model, text: &Text) -> Result<Vec<u32>> {
    match &options.sampling.prompt {
        Some(prompt) => model
            .tokenizer
            .encode_prompt(prompt)
            .and_then(|tokens| model.accept(tokens))
            .context("the prompt"),
        None => Ok(text.tokens.iter().copied().take(USUAL_PROMPT).collect()),
    }
}

fn begin(options: &Options, stream: &Stream, model: &Model, ranks: usize) -> Result<(Run, Text, State)> {
    let text = read_text(options, model, Tokenizer::encode_file)?;
    let (settings, steps) = (options.settings(&model.config, ranks)?, options.steps.unwrap_or(USUAL_STEPS));
    let state = State::new(stream, model.initial_weights(stream, settings.seed)?)?;
    Ok((Run { settings, steps, text_fingerprint: text.fingerprint() }, text, state))
}

/// `output` is the `folder`, if the run saves there again.
fn resume(
    options: &Options,
    stream: &Stream,
    model: &Model,
    folder: &Path,
    output: Option<&Output>,
) -> Result<(Run, Text, State)> {
    let read = || {
        let checkpoint = Checkpoint::read(folder)?;
        checkpoint.expect_fit(model)?;
        anyhow::Ok((checkpoint.upload(stream, model)?, checkpoint))
    };
    let (state, checkpoint) = read().with_context(|| folder.join(CHECKPOINT).display().to_string())?;
    let (run, folder) = (checkpoint.run(), folder.display());
    let is_same = |text: &Text| text.fingerprint() == run.text_fingerprint;
    let text = Some(read_text(options, model, Tokenizer::encode_file)?).filter(is_same);
    let text = text.or_else(|| read_text(options, model, Tokenizer::encode_verbatim).ok().filter(is_same));
    let text = text.with_context(|| {
        format!("the run in {folder} had another text or {TOKENIZER}: name the same file")
    })?;
    let steps = options.steps.unwrap_or(run.steps);
    ensure!(steps >= state.step, "the run in {folder} is at step {}, past --steps {steps}", state.step);
    if let Some(output) = output {
        output.folder.remove_drafts(Some(&checkpoint));
    }
    Ok((Run { steps, ..run }, text, state))
}

/// Takes the steps that are left, and saves.
fn train(options: &Options, stream: &Stream, ranks: &Ranks, job: &mut Job) -> Result<()> {
    let Job { model, run, text, state, output, .. } = job;
    let (layout, bucket_bytes) = (model.layout()?, (options.parallel.bucket * f64::from(1 << 20)) as usize);
    let mut trainer = Trainer::new(stream, ranks, &layout, run.settings, bucket_bytes, state)?;
    if ranks.is_first() {
        let (parameters, tokens, device) = (layout.count(), text.tokens.len(), stream.device().name());
        let others = if ranks.size > 1 { format!(", {} ranks", ranks.size) } else { String::new() };
        let warning = if output.is_none() { " There is no --out, so nothing will be saved." } else { "" };
        note(format!("Training {parameters} parameters on {tokens} tokens ({device}{others}).{warning}"));
    }

    // A first signal lets the step and the saving finish. Any other, or a later one, ends the program at once.
    let is_ending = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, is_ending.clone())?;
        flag::register(signal, is_ending.clone())?;
    }

    let progress = Progress::new(state.step..run.steps, options.json || !ranks.is_first())?;
    let (mut is_last, mut is_stopped, mut shown) = (false, false, Ok(()));
    while !is_last {
        // If the reader has gone, the run ends as it does for a signal. Other ranks learn of that in the next step.
        let wishes_to_stop = |shown: &Result<()>| shown.is_err() || is_ending.load(Ordering::Relaxed);
        let report;
        (report, is_stopped) = trainer.step(text, state, wishes_to_stop(&shown))?;
        shown = shown.and_then(|()| if ranks.is_first() { progress.show(&report) } else { Ok(()) });
        is_last = state.step == run.steps || is_stopped || ranks.size == 1 && wishes_to_stop(&shown);
        if let Some(output) = output.as_mut().filter(|_| is_last || state.step % options.save_every == 0) {
            progress.suspend(|| output.save(stream, model, run, state))?;
        }
    }
    let was_interrupted = is_ending.swap(true, Ordering::Relaxed) || is_stopped && shown.is_ok();
    // No rank may fail while the first still waits for this step, or it would not save.
    ranks.meet()?;
    ensure!(!was_interrupted, "interrupted after step {}", state.step);
    shown.with_context(|| format!("stopped after step {}", state.step))
}

fn print_sample(
    options: &Options,
    stream: &Stream,
    model: &Model,
    state: &State,
    prompt: Vec<u32>,
    seed: u64,
) -> Result<()> {
    let weights = cast(stream, &state.weights)?;
    let gpt2 = Gpt2 { stream, config: &model.config, weights: model.layout()?.views(&weights)? };
    let sample = sample::sample(&gpt2, prompt, &options.sampling, seed)?;
    let text = model.tokenizer.decode(&sample.tokens)?;
    let printed = match (options.json, options.sampling.logits) {
        (true, true) => json!({"text": text, "tokens": sample.tokens, "logits": sample.logits}).to_string(),
        (true, false) => json!({"text": text, "tokens": sample.tokens}).to_string(),
        // A young model writes bytes that would upset a terminal.
        _ => text.replace(|letter: char| letter.is_control() && !"\n\t".contains(letter), "\u{FFFD}"),
    };
    writeln!(io::stdout(), "{printed}").context("cannot print")
}
