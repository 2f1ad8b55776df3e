//! An epilogue's two ways, in the steps that the consumer's loop has for them.

use crate::element::Float;
use crate::gemm::epilogue::direct::{self, Finishing, Patches, Vectors};
use crate::gemm::epilogue::{Args, Epilogue, staged};
use crate::tile::{Patch, TmaStaging};
use core::marker::PhantomData;
use warpsmith_simt::compact::Each;
use warpsmith_simt::tma::TensorMap;

/// [`Direct`] or [`Staged`]. An entry has one, since with both it would take too long to compile.
pub trait Ending<T> {
    /// Whether the results leave by TMA.
    #[doc(hidden)]
    const IS_DIRECT: bool;
    /// What it holds in registers from the last product on.
    #[doc(hidden)]
    type Loaded;

    /// Starts loads that the whole product hides.
    #[doc(hidden)]
    fn before_product(_: &Args, _: Patches, _: &mut TmaStaging) {}

    /// Loads that the last step, at least, hides.
    #[doc(hidden)]
    fn load(args: &Args, patches: Patches) -> Self::Loaded;

    /// Stores the results.
    #[doc(hidden)]
    fn finish(
        args: &Args,
        patches: Patches,
        sums: &[Patch<f32>],
        loaded: Self::Loaded,
        maps: [&TensorMap; 2],
        outgoing: &mut TmaStaging,
    );
}

/// `E` for any layouts and types.
pub struct Staged<E>(PhantomData<E>);

impl<T: Float<Real = f32>, E: Epilogue> Ending<T> for Staged<E> {
    const IS_DIRECT: bool = false;
    type Loaded = ();

    fn load(_: &Args, _: Patches) {}

    fn finish(
        args: &Args,
        patches: Patches,
        sums: &[Patch<f32>],
        (): (),
        _: [&TensorMap; 2],
        outgoing: &mut TmaStaging,
    ) {
        let (staging, corner) =
            (outgoing.unrounded(), |patch| patches.corner(patch).each(|index| index as usize));
        let (count, stage) = (sums.len() as u32, |patch| staging.put(sums, patch));
        // More inputs leave registers for fewer packs.
        if const { E::INPUTS.len() <= 2 } {
            staged::finish::<T, E, 4, 16>(args, patches.result, count, staging, corner, stage);
        } else {
            staged::finish::<T, E, 2, 8>(args, patches.result, count, staging, corner, stage);
        }
    }
}

/// `E` in the sums' own registers. Its outputs and its `Rows`, which are present, have 16-bit elements in aligned rows of whole 16 bytes,
/// and its `Columns` are aligned pairs. If it `SCATTERS`, it has no `Rows`, and its result may be [scattered](Args::is_scattered).
pub struct Direct<E, const SCATTERS: bool = false>(PhantomData<E>);

impl<T: Float<Real = f32>, E: Epilogue, const SCATTERS: bool> Ending<T> for Direct<E, SCATTERS> {
    const IS_DIRECT: bool = true;
    type Loaded = Vectors;

    fn before_product(args: &Args, patches: Patches, outgoing: &mut TmaStaging) {
        if let Some(input) = const { direct::slotted(E::INPUTS) } {
            direct::fetch::<T>(args, &args.inputs[input], patches, 0, outgoing);
        }
    }

    fn load(args: &Args, patches: Patches) -> Vectors {
        Vectors::load::<T>(args, E::INPUTS, patches)
    }

    fn finish(
        args: &Args,
        patches: Patches,
        sums: &[Patch<f32>],
        vectors: Vectors,
        maps: [&TensorMap; 2],
        outgoing: &mut TmaStaging,
    ) {
        Finishing { args, patches, sums, vectors: &vectors, maps, may_scatter: SCATTERS }
            .finish::<T, E>(outgoing);
    }
}

/// The bare sums, as [`Direct`] would store them. With `CUTS` it is for a schedule that
/// [cuts rows](crate::gemm::Schedule::CUTS_ROWS), and the result has a [ragged](crate::tile::ragged) map.
pub struct Bare<const CUTS: bool>;

impl<T: Float<Real = f32>, const CUTS: bool> Ending<T> for Bare<CUTS> {
    const IS_DIRECT: bool = true;
    type Loaded = ();

    fn load(_: &Args, _: Patches) {}

    fn finish(
        args: &Args,
        patches: Patches,
        sums: &[Patch<f32>],
        (): (),
        [out, _]: [&TensorMap; 2],
        outgoing: &mut TmaStaging,
    ) {
        (0..)
            .zip(sums)
            .for_each(|(patch, sums)| patches.store::<T, CUTS>(args, (patch, *sums), out, outgoing));
    }
}
