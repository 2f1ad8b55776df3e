//! What the rows of one loss share, whether their logits come at once or in chunks.

use super::launch::{Launch, count, total};
use super::{CrossEntropy, Reduction};
use crate::{DType, Result};
use warpsmith_blocks::ids::Ids;
use warpsmith_blocks::real::Scalar;
use warpsmith_kernels::cross_entropy::targets::Targets;
use warpsmith_kernels::cross_entropy::{Problem, Smoothing};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::Global;

pub struct Batch {
    targets: Targets,
    /// Each row's loss, densely.
    losses: Option<Operand>,
    /// Where their sum goes, if they are reduced.
    sum: Option<Operand>,
    /// With its stride from row to row.
    dloss: Option<(Operand, usize)>,
    /// A mean is divided by one of these: by the first if only the device knows how many rows count.
    count: Global<u64>,
    divisor: f64,
    pub gradient_scale: f64,
    smoothing: Smoothing,
}

impl Batch {
    /// For logits of `dtype`, with these axes of `rows`.
    pub fn new(
        call: &mut Call,
        op: &CrossEntropy,
        dtype: DType,
        (rows, classes): (&[usize], usize),
        targets: &Operand,
        [loss, dloss]: [Option<Operand>; 2],
    ) -> Result<Self> {
        let CrossEntropy { ignored, reduction, gradient_scale, label_smoothing } = *op;
        call.expect_shape(targets, rows)?;
        call.expect_shapes([loss.as_ref(), dloss.as_ref()], op.loss_shape(rows))?;
        if !gradient_scale.is_finite() {
            return Err(call.invalid("gradient_scale", "a finite number", gradient_scale));
        }
        call.expect_in_range("gradient_scale", gradient_scale, dtype)?;
        if !(0.0..=1.0).contains(&label_smoothing) {
            return Err(call.invalid("label_smoothing", "a share from 0 to 1", label_smoothing));
        }
        let [floor, peak] = [label_smoothing / classes as f64, 1.0 - label_smoothing].map(Scalar::new);
        let (rows, ids) = (targets.len(), call.ids(targets, classes)?);
        let targets = Targets { ids, ignored: ignored.unwrap_or(0), ignores: ignored.is_some() };
        let (count, divisor) = match reduction == Reduction::Mean {
            true if targets.ignores && rows > 0 => (count(call, targets, rows)?, 1.0),
            true => (Global::NULL, rows as f64),
            false => (Global::NULL, 1.0),
        };
        let losses = loss.map(|loss| match reduction {
            Reduction::None if loss.is_dense() => Ok(loss),
            Reduction::None => call.staged(&loss, false),
            _ => call.scratch(loss.dtype, &[rows]),
        });
        Ok(Self {
            targets,
            losses: losses.transpose()?,
            sum: loss.filter(|_| reduction != Reduction::None),
            dloss: dloss.map(|dloss| by_row(call, dloss)).transpose()?,
            count,
            divisor,
            gradient_scale,
            smoothing: Smoothing { floor, peak, is_applied: label_smoothing > 0.0 },
        })
    }

    /// Takes the rows from `first` on, as many as there are `logits`.
    pub fn run(
        &self,
        call: &mut Call,
        first: usize,
        logits: &Operand,
        dlogits: Option<&Operand>,
    ) -> Result<()> {
        let (launch, ids) = (Launch::choose(call, logits, dlogits.is_some())?, self.targets.ids);
        let from_first = |vector: Operand, stride: usize| {
            vector.pointer::<u8>().offset(first * stride * vector.dtype.size())
        };
        let problem = Problem {
            logits: launch.shape.input(call, logits)?,
            targets: Targets {
                ids: Ids { base: ids.base.offset(first * ids.element.size()), ..ids },
                ..self.targets
            },
            losses: self.losses.map_or(Global::NULL, |losses| from_first(losses, 1)),
            dlogits: launch.shape.gradient(call, dlogits)?,
            dloss: self.dloss.map_or(Global::NULL, |(dloss, stride)| from_first(dloss, stride)),
            dloss_stride: self.dloss.map_or(0, |(_, stride)| stride),
            scale: Scalar::new(self.gradient_scale / self.divisor),
            count: self.count,
            smoothing: self.smoothing,
        };
        // SAFETY: the logits and their gradient have the shape's rows, and the vectors an element for each.
        unsafe { launch.run(call, problem) }
    }

    /// Adds up the losses, once all rows have run.
    pub fn finish(self, call: &mut Call) -> Result<()> {
        self.sum.zip(self.losses).map_or(Ok(()), |(sum, losses)| total(call, losses, self.divisor, &sum))
    }
}

fn by_row(call: &mut Call, dloss: Operand) -> Result<(Operand, usize)> {
    match dloss.layout.merged_stride(0..dloss.rank()) {
        _ if dloss.len() == 1 => Ok((dloss, 0)),
        Some(stride) => Ok((dloss, stride)),
        None => Ok((call.dense_copy(&dloss)?, 1)),
    }
}
