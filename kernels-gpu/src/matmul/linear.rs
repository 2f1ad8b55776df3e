//! The epilogue of a linear layer: `out = activation(alpha sums + beta addend + bias)`, which saves the activation's input.

use warpsmith_blocks::activation::Activation;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::formula::Kind;
use warpsmith_blocks::gemm::epilogue::{Args, Epilogue, Lane};
use warpsmith_blocks::real::Real;
use warpsmith_simt::compact::{Each, from_fn};

/// The bias's place among the inputs.
pub const BIAS: usize = 0;
/// The addend's.
pub const ADDEND: usize = 1;

/// The scalars are `alpha` and `beta`. Either input may be absent, and without `ADDS` the addend is.
pub(super) struct Linear<const ADDS: bool>;

impl<const ADDS: bool> Epilogue for Linear<ADDS> {
    const INPUTS: &'static [Kind] = if ADDS { &[Kind::Columns, Kind::Rows] } else { &[Kind::Columns] };

    fn apply<T: Float, const N: usize>(args: &Args, lane: &mut impl Lane<T::Real, N>) -> [T::Real; N] {
        let [alpha, beta, ..] = args.scalars.each(T::Real::of);
        let mut offsets = lane.input(BIAS);
        if ADDS && args.inputs[ADDEND].is_present() {
            let addend = lane.input(ADDEND);
            offsets = from_fn(|i| beta.fma(addend[i], offsets[i]));
        }
        let values = lane.sums(|i, sum| alpha.fma(sum, offsets[i]));
        lane.save(&values);
        args.activation.apply(values, lane.rounds_to_16_bits())
    }

    fn only_scales(args: &Args) -> bool {
        !(ADDS && args.inputs[ADDEND].is_present()
            || args.inputs[BIAS].is_present()
            || args.saved.is_present())
            && args.activation == Activation::Identity
    }
}
