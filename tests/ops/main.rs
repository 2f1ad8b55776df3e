//! Every op, through the public API, against an f64 reference, on every back end that is present.

mod adamw;
mod attention;
mod batch_norm;
mod cache_write;
mod cast;
mod conv;
mod copy;
mod cross_entropy;
mod cumsum;
mod dropout;
mod elementwise;
mod embedding;
mod embedding_norm;
mod every_op;
mod experts;
mod group_norm;
mod im2col;
mod linear_cross_entropy;
mod masked_softmax;
mod matmul;
mod norm;
mod quantize;
mod random;
mod range;
mod reduce;
mod resample;
mod residual_norm;
mod rope;
mod row_ops;
mod runtime;
mod sample;
mod softmax;
mod support;
mod top_k;

use support::{family_of, streams};

/// The kernel families whose every entry some test launches, as [`support::Coverage`] makes sure, besides
/// those of [`row_ops`].
#[rustfmt::skip]
const COVERED: &[&[&str]] = &[
    adamw::FAMILIES,
    attention::FAMILIES,
    attention::dropout::FAMILIES,
    attention::fp8::FAMILIES,
    attention::planned::FAMILIES,
    batch_norm::FAMILIES,
    cache_write::FAMILIES,
    cast::FAMILIES,
    conv::FAMILIES,
    copy::FAMILIES,
    cross_entropy::FAMILIES,
    cumsum::FAMILIES,
    dropout::FAMILIES,
    elementwise::FAMILIES,
    elementwise::ids::FAMILIES,
    embedding_norm::FAMILIES,
    experts::FAMILIES,
    group_norm::FAMILIES,
    masked_softmax::FAMILIES,
    embedding::FAMILIES,
    im2col::FAMILIES,
    matmul::FAMILIES,
    matmul::dact::FAMILIES,
    matmul::dact::PASSES,
    matmul::gated::FAMILIES,
    matmul::gated::PASSES,
    matmul::grouped::FAMILIES,
    matmul::grouped::GRADIENT_FAMILIES,
    matmul::quantized::FAMILIES,
    matmul::quantized::PACKING_FAMILIES,
    matmul::scaled::FAMILIES,
    matmul::skinny::FAMILIES,
    norm::FAMILIES,
    norm::split::FAMILIES,
    quantize::FAMILIES,
    random::FAMILIES,
    reduce::FAMILIES,
    resample::FAMILIES,
    residual_norm::FAMILIES,
    rope::FAMILIES,
    sample::FAMILIES,
    softmax::FAMILIES,
    softmax::SPLIT_FAMILIES,
    top_k::FAMILIES,
];

#[test]
fn every_kernel_belongs_to_a_covered_family() {
    let mut covered = COVERED.concat();
    covered.extend(row_ops::table::all::<f32>().iter().map(|op| op.name));
    for stream in streams() {
        let is_covered = |kernel: &&str| covered.contains(&family_of(kernel));
        let uncovered: Vec<_> = stream.device().kernels().filter(|kernel| !is_covered(kernel)).collect();
        assert!(uncovered.is_empty(), "no test launches {uncovered:?}");
    }
}
