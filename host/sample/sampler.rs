//! Drawing tokens from logits.

use crate::{Float, Id, Result, Stream, Tensor, View, ViewMut};
use std::ops::RangeInclusive;
use warpsmith_blocks::ids::Ids;
use warpsmith_kernels::sample::SAMPLE;
use warpsmith_kernels::sample::draw::{self, Args};
use warpsmith_runtime::kit::{Call, Operand, RawView, allocating};
use warpsmith_simt::Global;

const OP: &str = "sample";

/// Draws a class from the softmax of each row of `[..., classes]` logits, in one launch.
///
/// As in `transformers`, the temperature comes first, and then top-k, top-p and min-p, each on what the last has left.
/// Among equal logits the earlier class counts as the likelier. A logit of -inf or NaN is never drawn. A row with a
/// logit of inf gives the first such class, and one with nothing to draw gives 0.
///
/// Each row has a seed and a step, such as its request's seed and the position of its token, and takes its words from
/// `Philox::new(seed, step)`. So its class depends on those, its logits and its settings, and on nothing else in the batch.
/// The `_from` forms read each row's setting on the device. All such operands broadcast to the rows' shape.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let logits = stream.upload(&[1.0f32, 3.0, 2.0, 9.0, 9.0, 0.0], [2, 3])?;
/// let (seeds, steps) = (stream.upload(&[7i64, 8], [2])?, stream.upload(&[0u32], [1])?);
/// // The first row is greedy.
/// let temperatures = stream.upload(&[0.0f32, 0.8], [2])?;
/// let sampler = Sampler::new(&seeds, &steps).temperature_from(&temperatures).top_p(0.9);
/// let tokens: Vec<u32> = stream.download(&sampler.forward(&stream, &logits)?)?;
/// assert!(tokens[0] == 1 && tokens[1] < 2);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampler<'a> {
    seeds: RawView<'a>,
    steps: RawView<'a>,
    temperature: Setting<'a, f64>,
    top_k: Setting<'a, usize>,
    top_p: Setting<'a, f64>,
    min_p: Setting<'a, f64>,
}

#[derive(Clone, Copy, Debug)]
enum Setting<'a, T> {
    Same(T),
    Each(RawView<'a>),
}

impl<'a> Sampler<'a> {
    /// With a temperature of 1, and no filter. A signed seed or step stands for the `u64` with its bits.
    pub fn new<S: Id, P: Id>(seeds: impl Into<View<'a, S>>, steps: impl Into<View<'a, P>>) -> Self {
        Self {
            seeds: seeds.into().raw(),
            steps: steps.into().raw(),
            temperature: Setting::Same(1.0),
            top_k: Setting::Same(0),
            top_p: Setting::Same(1.0),
            min_p: Setting::Same(0.0),
        }
    }

    /// Divides the logits by `temperature`, which is finite and not negative. 0 picks the likeliest class.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature: Setting::Same(temperature), ..self }
    }

    /// Each row's. One that is not above 0 counts as 0.
    pub fn temperature_from(self, temperatures: impl Into<View<'a, f32>>) -> Self {
        Self { temperature: Setting::Each(temperatures.into().raw()), ..self }
    }

    /// Keeps the `k` likeliest classes. 0 keeps all.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: Setting::Same(k), ..self }
    }

    /// Each row's. A negative one keeps all too.
    pub fn top_k_from<I: Id>(self, ks: impl Into<View<'a, I>>) -> Self {
        Self { top_k: Setting::Each(ks.into().raw()), ..self }
    }

    /// Keeps the fewest likeliest classes whose probabilities reach `p`, from 0 to 1, and at least one.
    pub fn top_p(self, p: f64) -> Self {
        Self { top_p: Setting::Same(p), ..self }
    }

    /// Each row's. One out of range counts as the nearer end, and NaN keeps all.
    pub fn top_p_from(self, ps: impl Into<View<'a, f32>>) -> Self {
        Self { top_p: Setting::Each(ps.into().raw()), ..self }
    }

    /// Keeps the classes that are at least `p`, from 0 to 1, times as likely as the likeliest.
    pub fn min_p(self, p: f64) -> Self {
        Self { min_p: Setting::Same(p), ..self }
    }

    /// Each row's, as in [`top_p_from`](Self::top_p_from).
    pub fn min_p_from(self, ps: impl Into<View<'a, f32>>) -> Self {
        Self { min_p: Setting::Each(ps.into().raw()), ..self }
    }

    /// The classes, as a new tensor.
    pub fn forward<'x, T: Float, I: Id>(
        &self,
        stream: &Stream,
        logits: impl Into<View<'x, T>>,
    ) -> Result<Tensor<I>> {
        let logits = logits.into();
        let rows = &logits.shape()[..logits.shape().len().saturating_sub(1)];
        allocating(stream, OP, rows, |classes| self.forward_into(stream, logits, classes))
    }

    /// Writes the classes into `classes`, which has the shape of `logits` without its last axis.
    pub fn forward_into<'x, T: Float, I: Id>(
        &self,
        stream: &Stream,
        logits: impl Into<View<'x, T>>,
        classes: impl Into<ViewMut<'x, I>>,
    ) -> Result<()> {
        self.run(stream, logits.into().raw(), classes.into().raw())
    }

    fn run(&self, stream: &Stream, logits: RawView, classes: RawView) -> Result<()> {
        stream.call(OP, |call| {
            let (logits, classes) = (call.input("logits", logits)?, call.output("classes", classes)?);
            let [ref shape @ .., 1..=usize::MAX] = *logits.shape() else {
                return Err(call.invalid(
                    "logits",
                    "a shape [..., classes], with at least one class",
                    logits.shape(),
                ));
            };
            call.expect_shape(&classes, shape)?;
            let (top_ks, top_k) = match self.top_k {
                Setting::Same(k) => (Ids::ABSENT, k.try_into().unwrap_or(0)),
                Setting::Each(ks) => (ids(call, "top_k", ks, shape)?, 0),
            };
            let (rows, geometry) = super::rows(call, &logits)?;
            let args = Args {
                logits: rows,
                temperature: self.temperature.on_device(call, "temperature", 0.0..=f32::MAX.into(), shape)?,
                top_p: self.top_p.on_device(call, "top_p", 0.0..=1.0, shape)?,
                min_p: self.min_p.on_device(call, "min_p", 0.0..=1.0, shape)?,
                top_ks,
                top_k,
                seeds: ids(call, "seeds", self.seeds, shape)?,
                steps: ids(call, "steps", self.steps, shape)?,
                classes: super::indices(call, &classes)?,
            };
            // SAFETY: each block reads its row and its element of each setting, and writes its class.
            unsafe { call.launch(SAMPLE.get(logits.dtype.on_device(), ()), geometry, &args) }
        })
    }
}

impl Setting<'_, f64> {
    fn on_device(
        self,
        call: &mut Call,
        name: &'static str,
        range: RangeInclusive<f64>,
        shape: &[usize],
    ) -> Result<draw::Setting> {
        match self {
            Self::Same(value) if range.contains(&value) => {
                Ok(draw::Setting { values: Global::NULL, value: value as f32 })
            }
            Self::Same(value) => {
                Err(call.invalid(name, format!("a number from 0 to {:?}", *range.end() as f32), value))
            }
            Self::Each(values) => {
                Ok(draw::Setting { values: for_each_row(call, name, values, shape)?.pointer(), value: 0.0 })
            }
        }
    }
}

/// Any value is in range.
fn ids(call: &mut Call, name: &'static str, view: RawView, shape: &[usize]) -> Result<Ids> {
    let ids = for_each_row(call, name, view, shape)?;
    Ok(Ids { base: ids.pointer(), element: ids.dtype.on_device(), is_ready: ids.is_ready(), ..Ids::ABSENT })
}

fn for_each_row(call: &mut Call, name: &'static str, view: RawView, shape: &[usize]) -> Result<Operand> {
    let given = call.input(name, view)?;
    let each = call.broadcast(&given, shape)?;
    if each.is_dense() { Ok(each) } else { call.dense_copy(&each) }
}
