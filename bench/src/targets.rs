//! The speeds that the library aims for. Each is the least ratio of our speed to a baseline's.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Baseline {
    /// The bandwidth of a 256 MiB device copy.
    Copy,
    /// The faster of PyTorch eager and compiled, which for matmul is cuBLAS, and for attention and convolution cuDNN. The
    /// portable attention kernels have FlashAttention-2, which has only their instructions. Pages, packed
    /// sequences and sampling have FlashInfer, blocks of FP8 DeepGEMM, and int4 Humming.
    Peer,
    /// Our matmul with nothing fused into it, or our attention over a cache of 16 bits.
    Plain,
    /// The driver's launch of an empty kernel.
    Launch,
    OneSecond,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Target {
    pub work: &'static str,
    pub baseline: Baseline,
    /// For every case.
    pub least: f64,
    /// For the geometric mean of the cases.
    pub least_mean: Option<f64>,
}

macro_rules! targets {
    ($($name:ident: $work:literal, $least:expr, $baseline:ident $(, mean $mean:literal)?;)*) => {
        $(pub const $name: &Target = &Target {
            work: $work,
            baseline: Baseline::$baseline,
            least: $least,
            least_mean: targets!(@mean $($mean)?),
        };)*
        pub const ALL: &[&Target] = &[$($name),*];
    };
    (@mean) => { None };
    (@mean $mean:literal) => { Some($mean) };
}

targets! {
    ROWS: "Norms and softmax, to width 16384", 0.90, Copy;
    WIDE_ROWS: "Norms and softmax, wider", 0.80, Copy;
    ROWS_BACKWARD: "Their backward, to width 8192", 0.85, Copy;
    WIDE_ROWS_BACKWARD: "Their backward, wider", 0.65, Copy;
    STREAMING: "Dropout, elementwise, fused, reductions, transpose", 0.90, Copy;
    GATHERING: "GroupNorm, embedding, im2col, col2im", 0.70, Copy;
    TRAINING: "Cross-entropy, RoPE, cache write, AdamW", 0.85, Copy;
    PYTORCH: "Memory-bound ops against PyTorch", 0.95, Peer, mean 1.2;
    MATMUL: "Matmul, bf16 and f16", 0.90, Peer, mean 1.0;
    ODD_MATMUL: "Matmul, odd width", 3.0, Peer;
    SINGLE_MATMUL: "Matmul, f32 and TF32", 0.85, Peer;
    DOUBLE_MATMUL: "Matmul, f64", 0.70, Peer;
    PORTABLE_MATMUL: "Matmul, portable kernel", 0.55, Peer;
    FUSED_MATMUL: "Matmul with bias and activation, or gated", 1.0 / 1.1, Plain;
    ATTENTION: "Attention", 0.85, Peer;
    ATTENTION_BACKWARD: "Its backward", 0.65, Peer;
    PORTABLE_ATTENTION: "Attention and its backward, portable kernels", 0.90, Peer, mean 1.0;
    DROPOUT_ATTENTION: "Attention with dropout, both passes", 1.0, Peer;
    FUSED_LOSS: "A linear layer with its loss, both passes", 1.0, Peer;
    DECODING: "Decoding", 0.75, Copy;
    PAGED_DECODING: "Paged decoding", 0.92, Peer, mean 1.05;
    PREFILL: "Paged and packed prefill", 1.0, Peer;
    WIDE_ATTENTION: "Attention with heads of 256", 0.95, Peer;
    SAMPLING: "Sampling", 2.0, Peer;
    PROJECTIONS: "Projections in decoding", 0.75, Copy;
    BLOCK_FP8: "FP8 in blocks", 0.88, Peer, mean 1.02;
    SCALED_FP8: "FP8 with tensor or row scales", 0.85, Peer, mean 1.0;
    INT4: "Int4", 0.88, Peer, mean 1.05;
    INT4_ROW: "Int4, one row", 0.75, Copy;
    GROUPED: "Grouped products, bf16 and FP8", 0.88, Peer, mean 1.02;
    FP8_CACHE: "Decoding from an FP8 cache", 1.7, Plain;
    CONV: "Convolution", 0.75, Peer, mean 1.0;
    CONV_BACKWARD: "Its gradients", 0.60, Peer, mean 0.90;
    WINDOWS: "Depthwise convolution, pooling, upsampling", 0.80, Copy;
    BATCH_NORM: "BatchNorm in training, both passes", 1.1, Peer;
    HOST_TIME: "Host time of a small call", 1.0 / 1.5, Launch;
    SMALL: "Small problems in a graph", 1.0, Peer;
    FIRST_CALL: "First call, driver's cache empty", 1.0, OneSecond;

    // Over random shapes.
    ANY_ALIGNED_MATMUL: "Matmul, aligned rows", 0.85, Peer, mean 1.03;
    ANY_UNALIGNED_MATMUL: "Matmul, unaligned rows", 0.75, Peer, mean 1.0;
    ANY_SINGLE_MATMUL: "Matmul, f32", 0.75, Peer, mean 1.0;
    ANY_FUSED_MATMUL: "Matmul, fused epilogues", 0.85, Plain, mean 0.95;
    ANY_PORTABLE_MATMUL: "Matmul, portable kernels", 0.0, Peer, mean 0.68;
    ANY_BLOCK_FP8: "Matmul, FP8 in blocks", 0.88, Peer, mean 1.02;
    ANY_SCALED_FP8: "Matmul, FP8 with tensor or row scales", 0.85, Peer, mean 1.0;
    ANY_INT4: "Matmul, int4", 0.88, Peer, mean 1.05;
    ANY_GROUPED: "Matmul, in groups", 0.88, Peer, mean 1.02;
    ANY_CONV: "Convolution, any layer", 0.75, Peer, mean 1.0;
    ANY_CONV_BACKWARD: "Convolution's gradients, any layer", 0.60, Peer, mean 0.90;
    ANY_ATTENTION: "Attention, both passes", 0.92, Peer, mean 1.08;
    ANY_PORTABLE_ATTENTION: "Attention, portable kernels", 0.90, Peer, mean 1.0;
    ANY_ROWS: "Norms and softmax, widths 8 to 131072", 0.80, Copy, mean 0.96;
    ANY_ROWS_BACKWARD: "Their backward passes", 0.70, Copy, mean 0.90;
    ANY_WIDE_ROWS: "Wider rows and GroupNorm, both passes", 0.50, Copy, mean 0.65;
    ANY_MOVEMENT: "Transposes, reductions and embeddings", 0.70, Copy, mean 0.88;
}

impl Baseline {
    pub fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::Peer => "peer",
            Self::Plain => "plain",
            Self::Launch => "launch",
            Self::OneSecond => "1 s",
        }
    }
}
