//! What the workers are asked, and what they answer: one line of JSON each way. A worker answers only once
//! the GPU is idle, so that no two of them use it at once.

use crate::workloads::conv::Layer;
use serde::{Deserialize, Serialize};
use std::fmt;

/// An op on operands of one size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub op: String,
    pub dtype: String,
    /// That of the main input. For matmul, `[m, n, k]` or `[batch, m, n, k]`, or in groups `[groups, m, n, k]`; for ops on a table,
    /// `[tokens, rows, width]`; for `col2im`, that of the images; for attention, that of the keys. A convolution
    /// adds its outputs (unless it is depthwise), its window and its stride.
    pub shape: Vec<usize>,
}

impl Problem {
    /// Whether it multiplies by FP8 or int4 weights, or by those of experts.
    pub fn is_narrow(&self) -> bool {
        ["grouped", "matmul_fp8", "matmul_int4"].iter().any(|kind| self.op.starts_with(kind))
    }

    /// Whether its peer is a library that compiles each kernel at its first use.
    pub fn has_compiling_peer(&self) -> bool {
        self.is_narrow() || ["paged", "packed", "sample"].iter().any(|kind| self.op.starts_with(kind))
    }

    /// The floating-point operations of a matmul, a fused loss, a convolution or attention. As is usual, causal attention counts half, and the
    /// backward pass five products.
    pub fn operations(&self) -> f64 {
        let product = 2.0 * self.shape.iter().product::<usize>() as f64;
        if self.op.starts_with("matmul") {
            return product;
        }
        if self.op == "linear_cross_entropy" {
            return 3.0 * product;
        }
        if let Ok(layer) = Layer::new(&self.shape) {
            return 2.0 * layer.multiplications() as f64;
        }
        if self.op.starts_with("grouped") {
            return product / self.shape[0] as f64;
        }
        let products = if self.op.contains("_backward") { 5.0 } else { 2.0 };
        let share = match self.op.contains("_prefill") {
            // It is causal, and has four query heads for each key head.
            true => 2.0,
            false if self.op.contains("_causal") => 0.5,
            false => 1.0,
        };
        products * product * self.shape[2] as f64 * share
    }

    /// Makes it small enough for the CPU executor. Odd sizes stay odd, and the axes differ, so that a check
    /// which mixes them up fails.
    pub fn shrink(&mut self) {
        let step = if self.shape.len() > 3 { 2 } else { 8 };
        for (axis, size) in self.shape.iter_mut().enumerate() {
            *size = (step * (axis + 1) + *size % step).min(*size);
        }
        if self.op == "paged_decode_fp8" {
            self.shape[3] = self.shape[3].next_multiple_of(16);
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<String> = self.shape.iter().map(usize::to_string).collect();
        write!(f, "{}/{}/{}", self.op, self.dtype, sizes.join("x"))
    }
}

/// Whose time a figure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contender {
    Ours,
    /// Our matmul with nothing fused into it, or our attention over a cache of 16 bits.
    Plain,
    /// The driver's launch of an empty kernel.
    Launch,
    Eager,
    Compiled,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    /// Compiles the problems' kernels. Answered with the name of the device, or of the peer.
    Warm { problems: Vec<Problem> },
    /// Answered with the problem's [`Footprint`].
    Describe { problem: Problem },
    /// Captures a graph of `calls` calls, which take turns among `copies` sets of operands. A peer whose
    /// library is not installed answers with its name.
    Capture { contender: Contender, problem: Problem, calls: usize, copies: usize },
    /// Replays a graph once to warm up, and answers with the seconds of `count` more replays.
    Replay { contender: Contender, count: usize },
    /// Makes one call, and answers with the seconds until its result is there, or with nothing if one of
    /// its kernels was compiled before.
    FirstCall { problem: Problem },
    /// Answered with the host's seconds for a call, and on a GPU for a bare launch, in each of `batches`.
    HostTime { problem: Problem, calls: usize, batches: usize },
    /// Checks what our last timed calls wrote. Answered with the largest error, as a share of the tolerance.
    Check,
    /// Drops all graphs and operands.
    Clear,
}

/// What one call moves and runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Footprint {
    pub bytes_read: usize,
    pub bytes_written: usize,
    pub scratch_bytes: usize,
    pub kernels: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    Done(T),
    Failed(String),
    /// The failure took the worker's CUDA context with it.
    Lost(String),
}
