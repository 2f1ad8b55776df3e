//! A training step: forward, loss, backward, clipping and AdamW, captured once and replayed as one graph.

use crate::gpt2::Gpt2;
use crate::options::Settings;
use crate::parameters::Layout;
use crate::progress::Report;
use crate::text::{Batch, Text};
use anyhow::ensure;
use std::time::Instant;
use warpsmith::*;

/// Those of GPT-3.
const BETAS: [f64; 2] = [0.9, 0.95];
const EPS: f64 = 1e-8;
const MAX_GRADIENT_NORM: f64 = 1.0;

/// All that a step leaves to the next. Each tensor has the [`Layout`] of the parameters.
pub struct State {
    /// The steps that have been taken.
    pub step: u64,
    pub weights: Tensor<f32>,
    pub first_moment: Tensor<f32>,
    pub second_moment: Tensor<f32>,
}

impl State {
    pub fn new(stream: &Stream, weights: Tensor<f32>) -> Result<Self> {
        let (first_moment, second_moment) = (stream.zeros(weights.shape())?, stream.zeros(weights.shape())?);
        Ok(Self { step: 0, weights, first_moment, second_moment })
    }
}

pub struct Trainer<'a> {
    step: Step<'a>,
    graph: Graph,
}

/// A step's tensors, besides the [`State`] and its temporaries.
struct Step<'a> {
    stream: &'a Stream,
    layout: &'a Layout<'a>,
    settings: Settings,
    /// The tokens and their targets, which are uploaded before each replay.
    batch: Tensor<u32>,
    /// The learning rate and the step's number, likewise.
    schedule: Tensor<f32>,
    /// It counts on the device, so each replay draws other masks.
    generator: Generator,
    /// The weights as the model reads them. Updates are too small for bf16, so they go to the f32 ones.
    rounded: Tensor<bf16>,
    gradients: Tensor<f32>,
    /// The loss and the gradient's norm.
    results: Tensor<f32>,
}

impl<'a> Trainer<'a> {
    pub fn new(
        stream: &'a Stream,
        layout: &'a Layout,
        settings: Settings,
        state: &mut State,
    ) -> Result<Self> {
        let mut step = Step {
            stream,
            layout,
            settings,
            batch: stream.empty([2, settings.batch, settings.context])?,
            schedule: stream.empty([2])?,
            generator: Generator::new(stream, settings.seed)?,
            rounded: cast(stream, &state.weights)?,
            gradients: layout.zeros(stream)?,
            results: stream.empty([2])?,
        };
        step.generator.set_position(stream, state.step)?;
        // This compiles the kernels on all cores. The capture would take them one by one.
        stream.plan(|| step.enqueue(state))?.preload()?;
        let (graph, ()) = stream.capture(|| step.enqueue(state))?;
        Ok(Self { step, graph })
    }

    /// Takes the next step. `state` is the one that the graph was captured with.
    pub fn step(&mut self, text: &Text, state: &mut State) -> anyhow::Result<Report> {
        let Self { step: Step { stream, settings, batch, schedule, results, .. }, graph } = self;
        let (start, step) = (Instant::now(), state.step + 1);
        let (Batch { starts, tokens_and_targets }, learning_rate) =
            (text.batch(settings, step), settings.learning_rate(step));
        stream.upload_into(&tokens_and_targets, batch)?;
        stream.upload_into(&[learning_rate as f32, step as f32], schedule)?;
        graph.replay(stream)?;
        let [loss, gradient_norm] = stream.download(&*results)?.try_into().expect("there are two");
        let seconds = start.elapsed().as_secs_f64();

        ensure!((loss + gradient_norm).is_finite(), "step {step} has diverged: try a lower --learning-rate");
        state.step = step;
        let tokens_per_second = (settings.batch * settings.context) as f64 / seconds;
        let memory_bytes = stream.memory_usage().held_bytes + graph.memory_usage().held_bytes;
        Ok(Report {
            step,
            loss,
            gradient_norm,
            learning_rate,
            seconds,
            tokens_per_second,
            memory_bytes,
            starts,
        })
    }
}

impl Step<'_> {
    fn enqueue(&mut self, state: &mut State) -> Result<()> {
        self.find_gradients()?;
        self.update(state)
    }

    fn find_gradients(&mut self) -> Result<()> {
        let (stream, layout, p) = (self.stream, self.layout, self.settings.dropout);
        let (tokens, targets) = (self.batch.select(0, 0)?, self.batch.select(0, 1)?);
        let model = Gpt2 { stream, config: layout.config, weights: layout.views(&self.rounded)? };

        // A step has one subsequence, and each branch a stretch of it.
        let (philox, stretch) = (self.generator.draw(stream)?, tokens.len() * layout.config.width);
        let dropout =
            |branch| (p > 0.0).then(|| Dropout::new(p, philox.clone().offset((branch * stretch) as u64)));
        let (mut logits, activations) = model.forward(tokens, dropout)?;

        // The gradient replaces the logits, which are by far the largest tensor. Their padding is 0 already.
        let unpadded = logits.view_mut().slice(1, ..layout.config.vocabulary)?;
        let (targets, loss) = (targets.reshape([targets.len()])?, self.results.view_mut().select(0, 0)?);
        CrossEntropy::new().forward_backward_into(stream, InPlace, targets, loss, unpadded)?;
        model.backward(logits, tokens, activations, layout.views_mut(&mut self.gradients)?)
    }

    fn update(&mut self, State { weights, first_moment, second_moment, .. }: &mut State) -> Result<()> {
        let (stream, Layout { matrices, vectors, .. }) = (self.stream, self.layout);
        let mut norm = self.results.view_mut().select(0, 1)?;
        GlobalNorm::new().include(&self.gradients).forward_into(stream, &mut norm)?;

        let adamw = AdamW::new().betas(BETAS[0], BETAS[1]).eps(EPS).clip(&norm, MAX_GRADIENT_NORM);
        let adamw = adamw.rate_from(self.schedule.select(0, 0)?).step_from(self.schedule.select(0, 1)?);
        for (part, decay) in [(matrices, self.settings.weight_decay), (vectors, 0.0)] {
            adamw.weight_decay(decay).update_rounding(
                stream,
                self.gradients.slice(0, part.clone())?,
                weights.view_mut().slice(0, part.clone())?,
                first_moment.view_mut().slice(0, part.clone())?,
                second_moment.view_mut().slice(0, part.clone())?,
                self.rounded.view_mut().slice(0, part.clone())?,
            )?;
        }
        Ok(())
    }
}
