//! Depthwise convolution with any window.
//!
//! A thread takes three taps of a row at a time, for which its windows share their pixels. The threads of a block have
//! strips one below the other, so the L1 cache serves the rows that they share.

use super::Partials;
use crate::element::{Float, Type};
use crate::gemm::conv::Axis;
use crate::gemm::epilogue::staged::{Run, Scale, finish_groups};
use crate::gemm::epilogue::{self, Epilogue};
use crate::image::{Images, Sweep};
use crate::real::Real;
use crate::tile::with_nth;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Arch, Bounds, Plain, thread};

/// Threads in a block.
pub const THREADS: u32 = 256;
/// The launch bounds.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, THREADS, 2);
/// The taps that are taken together, along each axis.
pub const TAPS: u32 = 3;
/// The most pixels that a strip has for those of a row.
const MOST_PIXELS: usize = 17;

/// The channels of a thread.
pub const fn lanes(element: Type) -> usize {
    if element.lanes() < 4 { element.lanes() } else { 4 }
}

/// The taps from one window of a strip to the next: 1 or 2. Windows that share no pixels have [`TAPS`].
pub type Spread = u32;

/// The windows of a strip.
pub const fn strip_len(element: Type, spread: Spread) -> usize {
    if element.size() == 2 && spread < TAPS { 8 } else { 4 }
}

/// The windows that the kernels read.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Strips {
    /// Their channels are padded to whole, aligned packs.
    pub images: Images,
    /// Down and across.
    pub axes: [Axis; 2],
    /// Those of an image, without the padding.
    pub channels: u32,
}

impl Strips {
    /// For the `W` windows from `[image, y, x]` on, at `tap` and the next two across: shows `visit` each of those taps that
    /// exists, and its pixel in each window.
    fn for_taps<T: Float, const V: usize, const W: usize>(
        &self,
        spread: Spread,
        [image, y, x, channel]: [u32; 4],
        tap: [u32; 2],
        mut visit: impl FnMut(usize, [[T::Real; V]; W]),
    ) {
        let ([down, across], spread) = (&self.axes, spread as usize);
        let row = (tap[0] * down.spacing).wrapping_add_signed(down.start(y));
        let (left, start) = (
            (tap[1] * across.spacing).wrapping_add_signed(across.start(x)),
            self.images.at::<T>([image, row, 0, 0]),
        );
        let (start, size) =
            (start.offset(channel as usize).settled(), if row < down.size { across.size } else { 0 });
        let pixels: [[T; V]; MOST_PIXELS] = from_fn(|i| {
            let (windows, taps) =
                if spread < TAPS as usize { (0, i as u32) } else { (i as u32 / TAPS, i as u32 % TAPS) };
            let column = left
                .wrapping_add(windows.wrapping_mul(across.stride))
                .wrapping_add(taps.wrapping_mul(across.spacing));
            let at = start.offset((column as usize).wrapping_mul(self.images.strides[2]));
            if i < (W - 1) * spread + TAPS as usize {
                at.cast().load_if(column < size, Plain::ZEROED)
            } else {
                Plain::ZEROED
            }
        });
        let pixels = pixels.each(T::widen);
        for next in 0..TAPS as usize {
            if next == 0 || tap[1] + (next as u32) < across.taps.divisor {
                visit(next, from_fn(|window| pixels[window * spread + next]));
            }
        }
    }
}

/// The arguments of a convolution, or of its input's gradient.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The input.
    pub strips: Strips,
    /// One image, with a pixel for each tap, in the same packs.
    pub weight: Images,
    /// Over the packs that are together, the rows, those sets of packs, the strips of a row, and the images.
    pub sweep: Sweep<4>,
    /// The packs that neighbouring threads have.
    pub packs_together: u32,
    /// Its axes are the images, rows, columns and channels.
    pub epilogue: epilogue::Args,
}

/// The body of a kernel with strips of `W` windows. `N` is `2 V`.
pub fn convolve<T: Float, E: Epilogue, const V: usize, const W: usize, const N: usize>(
    args: &Args,
    spread: Spread,
) {
    let (strips @ Strips { axes: [down, across], .. }, epilogue) = (&args.strips, &args.epilogue);
    let Some(([pack, y, set, strip], image)) = args.sweep.own() else { return };
    let place @ [_, _, x, channel] =
        [image, y, strip * W as u32, (set * args.packs_together + pack) * V as u32];
    if channel >= strips.channels {
        return;
    }
    let (mut sums, mut tap) = ([[T::Real::ZERO; V]; W], [0; 2]);
    while tap[0] < down.taps.divisor {
        let weights: [[T; V]; TAPS as usize] = from_fn(|next| {
            let column = tap[1] + next as u32;
            let at = args
                .weight
                .at::<T>([0, down.mirrored(tap[0]), across.mirrored(column), 0])
                .offset(channel as usize);
            at.cast().load_if(column < across.taps.divisor, Plain::ZEROED)
        });
        strips.for_taps::<T, V, W>(spread, place, tap, |next, pixels| {
            let weights = T::widen(weights[next]);
            sums = from_fn(|window| from_fn(|i| pixels[window][i].fma(weights[i], sums[window][i])));
        });
        tap = if tap[1] + TAPS < across.taps.divisor { [tap[0], tap[1] + TAPS] } else { [tap[0] + 1, 0] };
    }

    let run = |window: u32, lane: u32| {
        let count = if channel + lane < strips.channels {
            across.windows.divisor.saturating_sub(x + window)
        } else {
            0
        };
        Run { first: [image, y, x + window, channel + lane].each(|index| index as usize), step: 1, count }
    };
    let (pairs, mut pair) = (sums.as_chunks::<2>().0, [[T::Real::ZERO; V]; 2]);
    if epilogue.packed && E::only_scales(epilogue) {
        return (0..).zip(pairs).for_each(|(index, pair)| {
            finish_groups::<T, Scale, V, 2, N>(epilogue, run(2 * index, 0), |i| pair[i])
        });
    }
    // Unrolled, a formula would take long to compile.
    for index in 0..thread::opaque(pairs.len() as u32) {
        with_nth(pairs, index, |nth| pair = *nth);
        if epilogue.packed {
            finish_groups::<T, E, V, 2, N>(epilogue, run(2 * index, 0), |i| pair[i]);
            continue;
        }
        let (lanes, mut own): ([[_; 2]; V], _) =
            (from_fn(|lane| [pair[0][lane], pair[1][lane]]), [T::Real::ZERO; 2]);
        for lane in 0..thread::opaque(V as u32) {
            with_nth(&lanes, lane, |nth| own = *nth);
            finish_groups::<T, E, 1, 2, 2>(epilogue, run(2 * index, lane), |i| [own[i]]);
        }
    }
}

/// The windows of a strip, for the weight's gradient.
pub const GRADIENT_STRIP: usize = 4;
/// Its shared memory: a pack of sums for each thread and tap.
pub const GRADIENT_SHARED_BYTES: u32 = THREADS * TAPS * TAPS * 16;

/// The arguments of the weight's gradient. The grid's third axis has the squares of taps.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct GradientArgs {
    /// The input.
    pub strips: Strips,
    /// In the same packs.
    pub dy: Images,
    /// Over the rows, the strips of a row, and the images.
    pub sweep: Sweep<2>,
    /// Where the sums go.
    pub partials: Partials,
}

/// The body of that kernel.
pub fn weight_gradient<T: Float, const V: usize>(args: &GradientArgs, spread: Spread) {
    const W: usize = GRADIENT_STRIP;
    let strips @ Strips { axes: [_, across], .. } = &args.strips;
    let squares_across = across.taps.divisor.div_ceil(TAPS).max(1);
    let corner =
        [thread::block_idx_z() / squares_across * TAPS, thread::block_idx_z() % squares_across * TAPS];
    args.partials.sum::<T::Real, V, { TAPS as usize }>(
        THREADS,
        corner,
        args.sweep.count(),
        |index, channel, sums| {
            let ([y, strip], image) = args.sweep.nth(index);
            let (x, left) = (strip * W as u32, across.windows.divisor - strip * W as u32);
            let first = args.dy.at::<T>([image, y, x, 0]).offset(channel as usize);
            let dy: [[T; V]; W] = from_fn(|i| {
                first.offset(i * args.dy.strides[2]).cast().load_if((i as u32) < left, Plain::ZEROED)
            });
            for (row, sums) in (corner[0]..).zip(sums) {
                strips.for_taps::<T, V, W>(
                    spread,
                    [image, y, x, channel],
                    [row, corner[1]],
                    |next, pixels| {
                        for (window, dy) in dy.each(T::widen).iter().enumerate() {
                            if (window as u32) < left {
                                sums[next] = from_fn(|i| pixels[window][i].fma(dy[i], sums[next][i]));
                            }
                        }
                    },
                );
            }
        },
    );
}
