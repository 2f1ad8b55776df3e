//! What is shown of each step: a bar on a terminal, a few lines in a log, or JSON.

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;
use std::io::{self, Write};
use std::ops::Range;
use warpsmith_demos::note;

/// How many steps get a line of their own.
const LINES: u64 = 10;

/// One step. These are the names in its JSON.
#[derive(Serialize)]
pub struct Report {
    pub step: u64,
    pub loss: f32,
    /// Before clipping.
    pub gradient_norm: f32,
    pub learning_rate: f64,
    /// From drawing the batch to having the loss.
    pub seconds: f64,
    pub tokens_per_second: f64,
    /// All that the run has taken from the device.
    pub memory_bytes: usize,
    /// Where each sequence starts among the text's tokens.
    pub starts: Vec<usize>,
}

pub struct Progress {
    bar: ProgressBar,
    /// From the steps that were done before to those that will be.
    steps: Range<u64>,
    json: bool,
}

impl Progress {
    pub fn new(steps: Range<u64>, json: bool) -> Result<Self> {
        let target = if json { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() };
        let style = ProgressStyle::with_template("{wide_bar} {msg}  {eta} left")?;
        let bar = ProgressBar::with_draw_target(Some(steps.end - steps.start), target).with_style(style);
        Ok(Self { bar, steps, json })
    }

    /// It fails if the JSON cannot be printed.
    pub fn show(&self, report: &Report) -> Result<()> {
        if self.json {
            return writeln!(io::stdout(), "{}", serde_json::to_string(report)?).context("cannot print");
        }
        let (Report { step, loss, tokens_per_second, .. }, Range { start, end }) =
            (report, self.steps.clone());
        let digits = end.to_string().len();
        let line = format!("step {step:digits$}/{end}  loss {loss:.4}  {tokens_per_second:.0} tokens/s");
        if [start + 1, end].contains(step) || step.is_multiple_of((end - start).div_ceil(LINES)) {
            self.suspend(|| note(&line));
        }
        self.bar.set_message(line);
        self.bar.inc(1);
        Ok(())
    }

    /// Hides the bar while `work` prints.
    pub fn suspend<R>(&self, work: impl FnOnce() -> R) -> R {
        self.bar.suspend(work)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
