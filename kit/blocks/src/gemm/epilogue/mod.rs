//! What a product does with its sums. An [`Epilogue`] is a formula, and the kernel finds its values one of two ways:
//!
//! | way | the sums | takes |
//! |---|---|---|
//! | direct | stay in their registers, and leave by TMA | Hopper, and 16-bit operands in aligned rows |
//! | staged | pass through shared memory | any GPU, layout and type |

pub(super) mod direct;
mod matrix;
pub(super) mod staged;

pub use matrix::Matrix;
pub use staged::Scale;

use super::{Schedule, Work};
use crate::activation::Activation;
use crate::divisor::ShortDivisor;
use crate::element::{Float, PACK_BYTES};
use crate::formula::{Kind, SCALARS};

/// The most inputs that an epilogue has, beside the sums.
pub const INPUTS: usize = 4;
/// The neighbours in a row that one access moves, where [`Args::packed`] allows it.
pub const PACK: usize = 4;

/// An epilogue's operands.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    /// In the order of [`Epilogue::INPUTS`]. One may be the result itself.
    pub inputs: [Matrix; INPUTS],
    /// The result.
    pub out: Matrix,
    /// Receives what the formula [saves](Lane::save), if it is present.
    pub saved: Matrix,
    /// The rows and columns of one result.
    pub size: [usize; 2],
    /// The formula's numbers.
    pub scalars: [f64; SCALARS],
    /// For a formula that offers a choice of them.
    pub activation: Activation,
    /// Whether the rows of every operand but those [`Kind::PerRow`] consist of whole, aligned packs.
    pub packed: bool,
    /// Whether the result's rows are the pixels of images, which only its map of windows describes.
    pub is_scattered: bool,
    /// If so, the height and the width of those.
    pub image: [ShortDivisor; 2],
}

warpsmith_simt::host_only! {
    impl Args {
        /// For a result of this `size` that goes to `out`, with no other operand, and elements moved one by one.
        pub fn new(out: Matrix, size: [usize; 2]) -> Self {
            let (inputs, saved) = ([Matrix::NONE; _], Matrix::NONE);
            let (activation, image) = (Activation::Identity, [ShortDivisor::of(1); 2]);
            Self { inputs, out, saved, size, scalars: [0.0; _], activation, packed: false, is_scattered: false, image }
        }
    }
}

impl Args {
    /// Whether a kernel for `T` moves whole packs. A pack of f64 is too wide.
    pub(crate) fn moves_packs<T: Float>(&self) -> bool {
        PACK * size_of::<T::Real>() <= PACK_BYTES && self.packed
    }

    /// Calls `finish` with these, or with a copy that ends where `work` does.
    pub(super) fn for_piece<S: Schedule, R>(&self, work: &Work, finish: impl FnOnce(&Self) -> R) -> R {
        let cut =
            S::CUTS_ROWS.then(|| Self { size: [self.size[0].min(work.rows_end), self.size[1]], ..*self });
        finish(cut.as_ref().unwrap_or(self))
    }
}

/// A formula of a product's sums. It works on several at once, so that a branch on its arguments is paid for once.
pub trait Epilogue {
    /// Its inputs, where [`Kind::Rows`] is the result's shape.
    const INPUTS: &'static [Kind];

    /// The results for the sums of `lane`, where the factors are of the type `T`.
    fn apply<T: Float, const N: usize>(args: &Args, lane: &mut impl Lane<T::Real, N>) -> [T::Real; N];

    /// Whether [`apply`](Self::apply) would only multiply by the first scalar, for which a kernel has a shorter way.
    fn only_scales(_: &Args) -> bool {
        false
    }
}

/// `N` places in a result, which one thread finishes together.
pub trait Lane<R, const N: usize> {
    /// Whether the results are sure to be rounded to 16 bits, so that shorter approximations will do.
    fn rounds_to_16_bits(&self) -> bool;

    /// The input with this `index`. One that is absent must be of [`Kind::Columns`], and gives -0, which adds nothing.
    fn input(&self, index: usize) -> [R; N];

    /// `first_step` of each index and sum. Asking for the sums last saves registers.
    fn sums(&mut self, first_step: impl Fn(usize, R) -> R) -> [R; N];

    /// Stores `values` in [`Args::saved`], if that is present.
    fn save(&mut self, values: &[R; N]);
}
