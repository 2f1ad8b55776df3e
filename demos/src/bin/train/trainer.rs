//! A training step: forward, loss, backward, clipping and AdamW, captured once and replayed as one graph.

use crate::buckets::Buckets;
use crate::gpt2::Gpt2;
use crate::options::Settings;
use crate::parameters::Layout;
use crate::progress::Report;
use crate::ranks::Ranks;
use crate::text::{Batch, Text};
use anyhow::ensure;
use std::ops::Range;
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
    ranks: &'a Ranks,
    layout: &'a Layout<'a>,
    settings: Settings,
    bucket_bytes: usize,
    /// This rank's part of each batch.
    sequences: Range<usize>,
    /// What its mean counts for in that of the whole batch.
    share: f64,
    /// The tokens and their targets, which are uploaded before each replay.
    batch: Tensor<u32>,
    /// The learning rate and the step's number, likewise.
    schedule: Tensor<f32>,
    /// It counts on the device, so each replay draws other masks.
    generator: Generator,
    /// The weights as the model reads them. Updates are too small for bf16, so they go to the f32 ones.
    rounded: Tensor<bf16>,
    /// The tables' gradients. Those of their padding, and of positions past the context, stay 0.
    dtables: Tensor<f32>,
    /// The loss, how many ranks wish to stop, and the gradient's norm.
    results: Tensor<f32>,
}

impl<'a> Trainer<'a> {
    pub fn new(
        stream: &'a Stream,
        ranks: &'a Ranks,
        layout: &'a Layout,
        settings: Settings,
        bucket_bytes: usize,
        state: &mut State,
    ) -> Result<Self> {
        let own = ranks.slice(settings.batch);
        let share = own.len() as f64 / settings.batch as f64;
        // A rank with none takes the same steps on one that counts for nothing.
        let sequences = if own.is_empty() { 0..1 } else { own };
        let mut step = Step {
            stream,
            ranks,
            layout,
            settings,
            bucket_bytes,
            batch: stream.empty([2, sequences.len(), settings.context])?,
            sequences,
            share,
            schedule: stream.empty([2])?,
            generator: Generator::new(stream, settings.seed)?,
            rounded: cast(stream, &state.weights)?,
            dtables: stream.zeros([layout.tables.len()])?,
            results: stream.zeros([3])?,
        };
        step.generator.set_position(stream, state.step)?;
        // This compiles the kernels on all cores. The capture would take them one by one.
        stream.plan(|| step.enqueue(state))?.preload()?;
        let (graph, ()) = stream.capture(|| step.enqueue(state))?;
        Ok(Self { step, graph })
    }

    /// Takes the next step. `state` is the one that the graph was captured with. It also says whether any rank `wishes_to_stop`.
    pub fn step(
        &mut self,
        text: &Text,
        state: &mut State,
        wishes_to_stop: bool,
    ) -> anyhow::Result<(Report, bool)> {
        let Self { step: Step { stream, ranks, settings, sequences, batch, schedule, results, .. }, graph } =
            self;
        let (start, step) = (Instant::now(), state.step + 1);
        let (Batch { starts, tokens_and_targets }, learning_rate) =
            (text.batch(settings, step, sequences.clone()), settings.learning_rate(step));
        stream.upload_into(&tokens_and_targets, batch)?;
        stream.upload_into(&[learning_rate as f32, step as f32], schedule)?;
        if wishes_to_stop {
            fill(stream, 1.0, results.view_mut().select(0, 1)?)?;
        }
        graph.replay(stream)?;
        ranks.synchronize(stream)?;
        let [loss, wishes, gradient_norm] = stream.download(&*results)?.try_into().expect("there are three");
        let seconds = start.elapsed().as_secs_f64();

        ensure!((loss + gradient_norm).is_finite(), "step {step} has diverged: try a lower --learning-rate");
        state.step = step;
        let tokens_per_second = (settings.batch * settings.context) as f64 / seconds;
        let memory_bytes = stream.memory_usage().held_bytes + graph.memory_usage().held_bytes;
        let report = Report {
            step,
            loss,
            gradient_norm,
            learning_rate,
            seconds,
            tokens_per_second,
            memory_bytes,
            starts,
        };
        Ok((report, wishes > 0.0))
    }
}

impl Step<'_> {
    fn enqueue(&mut self, state: &mut State) -> Result<()> {
        let dlayers = self.find_gradients()?;
        self.update(&dlayers, state)
    }

    /// It returns those that follow the tables in the layout.
    fn find_gradients(&mut self) -> Result<Tensor<f32>> {
        let (stream, layout, p) = (self.stream, self.layout, self.settings.dropout);
        let (tokens, targets) = (self.batch.select(0, 0)?, self.batch.select(0, 1)?);
        let model = Gpt2 { stream, config: layout.config, weights: layout.views(&self.rounded)? };

        // A step has one subsequence, each branch a stretch of it, and each sequence a part of that.
        let (philox, part) = (self.generator.draw(stream)?, self.settings.context * layout.config.width);
        let offset = |branch| ((branch * self.settings.batch + self.sequences.start) * part) as u64;
        let activations = model.forward(tokens, |branch| {
            (p > 0.0).then(|| Dropout::new(p, philox.clone().offset(offset(branch))))
        })?;

        let (criterion, mut loss) =
            (CrossEntropy::new().gradient_scale(self.share), self.results.view_mut().select(0, 0)?);
        let dy = model.head(&activations, targets, criterion, loss.view_mut(), &mut self.dtables)?;
        let mut gradients = Buckets::new(stream, self.ranks, layout, &mut self.dtables, self.bucket_bytes)?;
        model.backward(tokens, activations, dy, &mut gradients)?;
        let dlayers = gradients.finish()?;
        mul_scalar_into(stream, InPlace, self.share, loss)?;
        self.ranks.sum(stream, self.results.view_mut().slice(0, ..2)?)?;
        Ok(dlayers)
    }

    fn update(&mut self, dlayers: &Tensor<f32>, state: &mut State) -> Result<()> {
        let (stream, Layout { tables, blocks, vectors, .. }) = (self.stream, self.layout);
        let mut norm = self.results.view_mut().select(0, 2)?;
        GlobalNorm::from_iter([&self.dtables, dlayers]).forward_into(stream, &mut norm)?;

        let adamw = AdamW::new().betas(BETAS[0], BETAS[1]).eps(EPS).clip(&norm, MAX_GRADIENT_NORM);
        let adamw = adamw.rate_from(self.schedule.select(0, 0)?).step_from(self.schedule.select(0, 1)?);
        let ((dblocks, dvectors), decay) =
            (dlayers.view().split_at(0, blocks.len())?, self.settings.weight_decay);
        for (part, gradients, decay) in
            [(tables, self.dtables.view(), decay), (blocks, dblocks, decay), (vectors, dvectors, 0.0)]
        {
            adamw.weight_decay(decay).update_rounding(
                stream,
                gradients,
                state.weights.view_mut().slice(0, part.clone())?,
                state.first_moment.view_mut().slice(0, part.clone())?,
                state.second_moment.view_mut().slice(0, part.clone())?,
                self.rounded.view_mut().slice(0, part.clone())?,
            )?;
        }
        Ok(())
    }
}
