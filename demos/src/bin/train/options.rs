//! The command line.

use crate::config::Config;
use anyhow::{Result, ensure};
use clap::{Args, Parser};
use serde::{Deserialize, Serialize};
use std::f64::consts::PI;
use std::num::NonZeroU64;
use std::path::PathBuf;
use warpsmith_demos::DeviceOption;

pub const USUAL_STEPS: u64 = 120;
const NEW_MODEL_CONTEXT: usize = 16;
const LOADED_MODEL_CONTEXT: usize = 128;

/// Trains a GPT-2 on a text, and samples from it
#[derive(Parser)]
#[command(after_help = "The defaults are small enough for the CPU executor. On a GPU, try:
  train book.txt --layers 6 --width 384 --context 256 --batch 32 --steps 2000 --dropout 0.1 --out model")]
pub struct Options {
    /// The file to learn [default: a short, built-in text]
    pub text: Option<PathBuf>,
    #[command(flatten)]
    pub device: DeviceOption,
    /// Start from a model on the Hugging Face hub, or in a folder
    #[arg(long, value_name = "NAME_OR_DIR", conflicts_with = "NewModel")]
    pub model: Option<String>,
    /// Continue the run that was saved in this folder, and save there again unless there is an --out
    #[arg(long, value_name = "DIR", conflicts_with_all = ["model", "NewModel", "Training"])]
    pub resume: Option<PathBuf>,
    /// The step to stop after [default: 120, or that of the resumed run]
    #[arg(long, value_name = "N")]
    pub steps: Option<u64>,
    /// Save the model and a checkpoint in this folder, which must hold no model yet
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Also save after every so many steps
    #[arg(long, value_name = "N", default_value = "1000")]
    pub save_every: NonZeroU64,
    /// Print a line of JSON for each step, and one for the sample
    #[arg(long)]
    pub json: bool,
    #[command(flatten, next_help_heading = "A new model")]
    pub new_model: NewModel,
    #[command(flatten, next_help_heading = "Training")]
    training: Training,
    #[command(
        flatten,
        next_help_heading = "Several ranks, from RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT"
    )]
    pub parallel: Parallel,
    #[command(flatten, next_help_heading = "Sampling")]
    pub sampling: Sampling,
}

#[derive(Args)]
pub struct NewModel {
    /// Its blocks
    #[arg(long, value_name = "N", default_value = "1")]
    pub layers: usize,
    /// Its channels
    #[arg(long, value_name = "N", default_value = "64")]
    pub width: usize,
    /// Its attention heads, each of 32, 64 or 128 channels [default: of 64, or else 32]
    #[arg(long, value_name = "N")]
    pub heads: Option<usize>,
    /// Take the tokenizer of this model [default: a token for each byte]
    #[arg(long, value_name = "NAME_OR_DIR")]
    pub tokenizer: Option<String>,
}

#[derive(Args)]
struct Training {
    /// Sequences in a step, for each rank
    #[arg(long, value_name = "N", default_value = "8")]
    batch: usize,
    /// Tokens in a sequence, and the positions of a new model [default: 16, or up to 128 with --model]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// AdamW's highest rate [default: 0.25 / width, or 0.00005 with --model]
    #[arg(long, value_name = "RATE", value_parser = not_negative)]
    learning_rate: Option<f64>,
    /// The rate rises over so many steps
    #[arg(long, value_name = "N", default_value = "30")]
    warmup: u64,
    /// It then falls along a cosine, to a tenth at this step [default: it stays]
    #[arg(long, value_name = "STEP")]
    decay_until: Option<u64>,
    /// AdamW's decay of the matrices
    #[arg(long, value_name = "X", default_value = "0.1", value_parser = not_negative)]
    weight_decay: f64,
    /// The share of each branch that is dropped before it joins the residual stream
    #[arg(long, value_name = "P", default_value = "0", value_parser = not_negative)]
    dropout: f64,
    /// Decides the initial weights, the batches, the dropout masks and the sample
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
}

#[derive(Args)]
pub struct Parallel {
    /// Give up on a rank that does not come, or stays silent, for so many seconds
    #[arg(long, value_name = "S", default_value = "60")]
    pub rank_timeout: NonZeroU64,
    /// Add up the gradients whenever so many MiB are ready
    #[arg(long, value_name = "MIB", default_value = "25", value_parser = not_negative)]
    pub bucket: f64,
}

#[derive(Args)]
pub struct Sampling {
    /// The text to continue [default: the start of the training text]
    #[arg(long, value_name = "TEXT")]
    pub prompt: Option<String>,
    /// Tokens to add to it
    #[arg(long, value_name = "N", default_value = "100")]
    pub sample: usize,
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value = "0.7", value_parser = not_negative)]
    pub temperature: f64,
    /// With --json, also print the logits after each token
    #[arg(long, requires = "json")]
    pub logits: bool,
}

/// With the model and the text, these decide every bit of a run. A checkpoint holds them under these names.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// That of all ranks together.
    pub batch: usize,
    pub context: usize,
    learning_rate: f64,
    warmup: u64,
    decay_until: Option<u64>,
    pub weight_decay: f64,
    pub dropout: f64,
    pub seed: u64,
}

impl Options {
    /// The positions of a new model.
    pub fn context(&self) -> usize {
        self.training.context.unwrap_or(NEW_MODEL_CONTEXT)
    }

    /// Those of a new run on so many `ranks`.
    pub fn settings(&self, config: &Config, ranks: usize) -> Result<Settings> {
        let Training { batch, context, learning_rate, warmup, decay_until, weight_decay, dropout, seed } =
            self.training;
        let batch = batch.saturating_mul(ranks);
        let usual_rate = if self.model.is_some() { 5e-5 } else { 0.25 / config.width as f64 };
        let learning_rate = learning_rate.unwrap_or(usual_rate);
        let context = context.unwrap_or(LOADED_MODEL_CONTEXT.min(config.positions));
        let settings =
            Settings { batch, context, learning_rate, warmup, decay_until, weight_decay, dropout, seed };
        settings.check(config).map(|()| settings)
    }
}

impl Settings {
    pub fn check(&self, &Config { positions, .. }: &Config) -> Result<()> {
        let Self { batch, context, warmup, decay_until, dropout, .. } = *self;
        ensure!(batch > 0, "--batch must be at least 1");
        ensure!(
            (1..=positions).contains(&context),
            "--context must be from 1 to the model's {positions} positions, not {context}"
        );
        ensure!(
            decay_until.is_none_or(|end| end > warmup),
            "--decay-until must be past the --warmup of {warmup}"
        );
        ensure!((0.0..1.0).contains(&dropout), "--dropout must be at least 0 and below 1, not {dropout}");
        Ok(())
    }

    /// Steps count from 1. No rate depends on `--steps`, so a finished run can be continued.
    pub fn learning_rate(&self, step: u64) -> f64 {
        let share = match self.decay_until {
            _ if step < self.warmup => step as f64 / self.warmup as f64,
            None => 1.0,
            Some(end) => {
                0.55 + 0.45 * (PI * (step.min(end) - self.warmup) as f64 / (end - self.warmup) as f64).cos()
            }
        };
        self.learning_rate * share
    }
}

fn not_negative(text: &str) -> Result<f64> {
    let number: f64 = text.parse()?;
    ensure!(number >= 0.0 && number.is_finite(), "expected a finite number that is not negative");
    Ok(number)
}
