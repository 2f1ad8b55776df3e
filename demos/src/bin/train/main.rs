//! Trains a GPT-2 on warpsmith's kernels alone. The model is in `gpt2.rs`, and the step in `trainer.rs`.

mod checkpoint;
mod config;
mod gpt2;
mod layers;
mod model;
mod options;
mod output;
mod parameters;
mod progress;
mod sample;
mod text;
mod tokenizer;
mod trainer;

use anyhow::{Context, Result, ensure};
use checkpoint::{CHECKPOINT, Run};
use clap::Parser;
use gpt2::Gpt2;
use model::Model;
use options::{Options, USUAL_STEPS};
use output::Output;
use progress::Progress;
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use text::Text;
use trainer::{State, Trainer};
use warpsmith::{Stream, cast};
use warpsmith_demos::report;

/// The tokens of the text that make the prompt, if none is given.
const USUAL_PROMPT: usize = 10;

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(report, |()| ExitCode::SUCCESS)
}

fn run(options: &Options) -> Result<()> {
    let stream = &options.device.open()?.stream()?;
    let model = &Model::open(options)?;
    let text = &read_text(options, model)?;
    let prompt = prompt(options, model, text)?;
    let (run, mut state) = begin(options, stream, model, text)?;
    if state.step < run.steps {
        train(options, stream, model, text, &run, &mut state)?;
    } else if let Some(mut output) = Output::of(options)? {
        output.save(stream, model, &run, &state)?;
    }
    print_sample(options, stream, model, &state, prompt, run.settings.seed)
}

fn read_text(options: &Options, model: &Model) -> Result<Text> {
    let tokens = match &options.text {
        Some(path) => {
            let read = || model.encode(&fs::read(path)?);
            read().with_context(|| path.display().to_string())?
        }
        None => model.encode(text::BUILT_IN.as_bytes()).context("the built-in text")?,
    };
    Ok(Text { tokens })
}

fn prompt(options: &Options, model: &Model, text: &Text) -> Result<Vec<u32>> {
    match &options.sampling.prompt {
        Some(prompt) => model.encode(prompt.as_bytes()).context("the prompt"),
        None => Ok(text.tokens.iter().copied().take(USUAL_PROMPT).collect()),
    }
}

/// A new run, or the one to resume.
fn begin(options: &Options, stream: &Stream, model: &Model, text: &Text) -> Result<(Run, State)> {
    let text_fingerprint = text.fingerprint();
    let Some(folder) = &options.resume else {
        let (settings, steps) = (options.settings(&model.config)?, options.steps.unwrap_or(USUAL_STEPS));
        let state = State::new(stream, model.initial_weights(stream, settings.seed)?)?;
        return Ok((Run { settings, steps, text_fingerprint }, state));
    };
    let (run, state) = checkpoint::read(stream, &model.layout()?, folder)
        .with_context(|| folder.join(CHECKPOINT).display().to_string())?;
    let (steps, folder) = (options.steps.unwrap_or(run.steps), folder.display());
    ensure!(
        run.text_fingerprint == text_fingerprint,
        "the run in {folder} had another text: name the same file"
    );
    ensure!(steps >= state.step, "the run in {folder} is at step {}, past --steps {steps}", state.step);
    Ok((Run { steps, ..run }, state))
}

/// Takes the steps that are left, and saves.
fn train(
    options: &Options,
    stream: &Stream,
    model: &Model,
    text: &Text,
    run: &Run,
    state: &mut State,
) -> Result<()> {
    text.expect_room(run.settings.context)?;
    let mut output = Output::of(options)?;
    let (layout, device) = (model.layout()?, stream.device().name());
    let mut trainer = Trainer::new(stream, &layout, run.settings, state)?;
    let warning = if output.is_none() { " There is no --out, so nothing will be saved." } else { "" };
    eprintln!("Training {} parameters on {} tokens ({device}).{warning}", layout.count(), text.tokens.len());

    // A first signal lets the step and the saving finish. Any other, or a later one, ends the program at once.
    let is_ending = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, is_ending.clone())?;
        flag::register(signal, is_ending.clone())?;
    }

    let progress = Progress::new(state.step..run.steps, options.json)?;
    let mut is_last = false;
    while !is_last {
        progress.show(&trainer.step(text, state)?)?;
        is_last = state.step == run.steps || is_ending.load(Ordering::Relaxed);
        if let Some(output) = output.as_mut().filter(|_| is_last || state.step % options.save_every == 0) {
            progress.suspend(|| output.save(stream, model, run, state))?;
        }
    }
    let was_interrupted = is_ending.swap(true, Ordering::Relaxed);
    ensure!(!was_interrupted, "interrupted after step {}", state.step);
    Ok(())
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
