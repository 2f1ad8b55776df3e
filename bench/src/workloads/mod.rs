//! For each op: its operands, the call that is timed, and the reference that checks it.

mod attention;
pub mod conv;
mod dropout;
mod elementwise;
mod embedding;
mod im2col;
mod layout;
mod matmul;
mod movement;
mod narrow;
mod norm;
mod reduce;
mod resample;
pub mod row_ops;
mod serving;
mod softmax;
mod training;

use crate::check::Checker;
use crate::data::Data;
use crate::protocol::Problem;
use anyhow::{Result, bail};
use layout::{CHANNELS_FIRST, Layout};
use norm::{Kind, fused};
use warpsmith::{Float, Stream, bf16, f16};

pub type Workload = Box<dyn Work>;

pub trait Work {
    fn call(&mut self, stream: &Stream) -> warpsmith::Result<()>;
    fn check(&self, checker: &mut Checker) -> Result<()>;
}

/// Joins some operands, the call on them, and the check of what it wrote.
fn workload<Operands: 'static>(
    operands: Operands,
    call: impl Fn(&Stream, &mut Operands) -> warpsmith::Result<()> + 'static,
    check: impl Fn(&mut Checker, &Operands) -> Result<()> + 'static,
) -> Result<Workload> {
    struct Joined<Operands, Call, Check>(Operands, Call, Check);
    impl<Operands, Call, Check> Work for Joined<Operands, Call, Check>
    where
        Call: Fn(&Stream, &mut Operands) -> warpsmith::Result<()>,
        Check: Fn(&mut Checker, &Operands) -> Result<()>,
    {
        fn call(&mut self, stream: &Stream) -> warpsmith::Result<()> {
            self.1(stream, &mut self.0)
        }

        fn check(&self, checker: &mut Checker) -> Result<()> {
            self.2(checker, &self.0)
        }
    }
    Ok(Box::new(Joined(operands, call, check)))
}

pub fn build(data: &mut Data, problem @ Problem { op, dtype, shape }: &Problem) -> Result<Workload> {
    match dtype.as_str() {
        "bf16" if op.starts_with("adamw") => training::adamw::<bf16>(data, op, shape),
        "f32" if op.starts_with("adamw") => training::adamw::<f32>(data, op, shape),
        "f16" => build_typed::<f16>(data, problem),
        "bf16" => build_typed::<bf16>(data, problem),
        "f32" => build_typed::<f32>(data, problem),
        "f64" => build_typed::<f64>(data, problem),
        _ => bail!("there is no type {dtype}"),
    }
}

fn build_typed<T: Float>(data: &mut Data, problem: &Problem) -> Result<Workload> {
    let (op, shape) = (problem.op.as_str(), problem.shape.as_slice());
    if let Some(op) = row_ops::table::all::<T>().into_iter().find(|known| known.name == op) {
        return row_ops::build(data, op, shape);
    }
    if let Some(workload) = resample::build::<T>(data, op, shape) {
        return workload;
    }
    match op {
        "copy" => movement::copy::<T>(data, shape),
        "transpose" => movement::transpose::<T>(data, shape),
        "rms_norm" => norm::forward::<T>(data, shape, Kind::Rms),
        "layer_norm" => norm::forward::<T>(data, shape, Kind::Layer),
        "group_norm" => norm::forward::<T>(data, shape, Kind::Group),
        "group_norm_nhwc" => norm::forward::<T>(data, shape, Kind::GroupNhwc),
        "group_norm_nhwc_backward" => norm::backward::<T>(data, shape, Kind::GroupNhwc),
        "rms_norm_backward" => norm::backward::<T>(data, shape, Kind::Rms),
        "layer_norm_backward" => norm::backward::<T>(data, shape, Kind::Layer),
        "group_norm_backward" => norm::backward::<T>(data, shape, Kind::Group),
        "residual_rms_norm" => fused::residual::<T>(data, shape, Kind::Rms, false),
        "residual_layer_norm" => fused::residual::<T>(data, shape, Kind::Layer, false),
        "residual_dropout_norm" => fused::residual::<T>(data, shape, Kind::Layer, true),
        "residual_rms_norm_backward" => fused::residual_backward::<T>(data, shape, Kind::Rms, false),
        "residual_layer_norm_backward" => fused::residual_backward::<T>(data, shape, Kind::Layer, false),
        "residual_dropout_norm_backward" => fused::residual_backward::<T>(data, shape, Kind::Layer, true),
        "embedding_norm" => fused::embedding::<T>(data, shape),
        "embedding" => embedding::forward::<T>(data, shape),
        "embedding_backward" => embedding::backward::<T>(data, shape),
        "write_rows" => embedding::write::<T>(data, shape),
        "im2col" => im2col::unfold::<T>(data, shape),
        "col2im" => im2col::fold::<T>(data, shape),
        "masked_softmax" => softmax::masked::<T>(data, shape),
        "softmax_backward" => softmax::backward::<T>(data, shape, false),
        "log_softmax_backward" => softmax::backward::<T>(data, shape, true),
        "dropout" => dropout::unmasked::<T>(data, shape, false),
        "dropout_backward" => dropout::unmasked::<T>(data, shape, true),
        "dropout_mask" => dropout::saving_mask::<T>(data, shape),
        "dropout_mask_backward" => dropout::from_mask::<T>(data, shape),
        "sum_axis0" => reduce::sum::<T>(data, shape, 0),
        "sum_axis1" => reduce::sum::<T>(data, shape, 1),
        "sum_all" => reduce::sum_all::<T>(data, shape),
        "max_axis1" => reduce::max::<T>(data, shape),
        "argmax_axis1" => reduce::argmax::<T>(data, shape),
        "global_norm" => training::global_norm::<T>(data, shape),
        "linear_cross_entropy" => training::linear_cross_entropy::<T>(data, shape),
        "cache_write" => serving::cache_write::<T>(data, shape),
        "matmul_nt_gated" => matmul::gated::<T>(data, shape),
        "quantize_fp8" => narrow::quantize::<T>(data, shape),
        _ if problem.is_narrow() => narrow::product::<T>(data, op, shape),
        _ if op.starts_with("paged") || op.starts_with("packed") => serving::attention::<T>(data, op, shape),
        _ if op.contains("conv") => conv::build::<T>(data, op, shape),
        _ if op.starts_with("batch_norm") => norm::batch::build::<T>(data, op, shape),
        _ if op.starts_with("sample") => serving::sample::<T>(data, op, shape),
        _ if op.starts_with("cross_entropy") => training::cross_entropy::<T>(data, op, shape),
        _ if op.starts_with("rope") => training::rope::<T>(data, op, shape),
        _ if op.starts_with("attention") => attention::build::<T>(data, op, shape),
        _ if op.starts_with("matmul") => matmul::build::<T>(data, op, shape),
        _ => elementwise::build::<T>(data, op, shape),
    }
}
