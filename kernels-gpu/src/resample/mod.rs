//! Pooling and upsampling. Each output is a weighted sum of a rectangle of pixels, or their maximum, and each pixel's gradient
//! is gathered from the outputs that read it.
//!
//! A thread has the same places in several *planes*: packs of channels, in one image or in several.

pub mod axis;
mod walk;

use axis::Axis;
use core::marker::PhantomData;
use walk::{Gather, walk};
use warpsmith_blocks::element::{Element, Float, Type};
use warpsmith_blocks::image::{Images, Sweep};
use warpsmith_blocks::kernels;
use warpsmith_blocks::output::{Output, load_pack, store_pack};
use warpsmith_blocks::real::{Real, select};
use warpsmith_blocks::walk::Width;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

/// Threads in a block.
pub const THREADS: u32 = 128;
const BOUNDS: Bounds = Bounds::new(Arch::Sm80, THREADS, 4);

/// A thread's planes, and the taps of a row that it loads together.
pub type Share = (usize, usize);
/// For a rectangle with short rows.
pub const BROAD: Share = (4, 2);
/// For longer ones.
pub const MIDDLING: Share = (2, 4);
/// For long ones.
pub const DEEP: Share = (1, 8);
/// For a maximum, which keeps its place too.
pub const MAXIMUM: Share = (2, 3);
/// For its gradient, which loads those places beside `dy`.
pub const SLIM: Share = (2, 2);

/// Single channels leave room for more planes.
pub const fn planes((width, (planes, _)): (Width, Share)) -> usize {
    if matches!(width, Width::Single) && planes > 1 { 2 * planes } else { planes }
}

/// As many as have the registers. A gradient's time is mostly that of waiting for its loads.
const fn backward_blocks(element: Type, (planes, _): Share) -> u32 {
    match (element, planes) {
        (Type::F64, _) => 2,
        (_, ..=2) => 4,
        _ => 3,
    }
}

/// The arguments of all these kernels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The input, or in a backward pass `dy`.
    pub from: Images,
    /// What they write. A search for the maxima writes only the `taps`.
    pub to: Images,
    /// How they write it. Between two passes its type is another than the kernel's.
    pub output: Output,
    /// For each output of a maximum, which of its taps that is. They may be absent in a forward pass.
    pub taps: Images,
    /// Whether those are `u32`, and not `u8`.
    pub has_many_taps: bool,
    /// Down and across.
    pub axes: [Axis; 2],
    /// Over the packs of channels, columns and images, or if it is `planar` over the columns, packs and images.
    pub sweep: Sweep<2>,
    /// The rows of a thread. The grid's second axis counts such bands.
    pub band: u32,
    /// Whether the pixels of a channel lie together.
    pub is_planar: bool,
    /// The images and the channels that there are.
    pub planes: [u32; 2],
    /// Those from one of a thread's planes to the next.
    pub next_plane: [u32; 2],
}

/// A thread's `P` planes of `V` channels.
struct Planes<'a, T, const V: usize, const P: usize> {
    args: &'a Args,
    /// The first one's image and channel.
    first: [u32; 2],
    column: u32,
    exist: [bool; P],
    element: PhantomData<T>,
}

type Pixel<T, const V: usize, const P: usize> = [[T; V]; P];

impl<'a, T: Float, const V: usize, const P: usize> Planes<'a, T, V, P> {
    /// A thread past the end has none, but goes along with its warp.
    fn own(args: &'a Args) -> Self {
        let index = thread::block_idx_x() as usize * THREADS as usize + thread::thread_idx_x() as usize;
        let ([a, b], image) = args.sweep.nth(index.min(args.sweep.count() - 1));
        let [pack, column] = if args.is_planar { [b, a] } else { [a, b] };
        let (first, is_inside) = ([image, pack * V as u32], index < args.sweep.count());
        let exists = |plane| (0..2).all(|i| first[i] + plane as u32 * args.next_plane[i] < args.planes[i]);
        Self { args, first, column, exist: from_fn(|plane| is_inside & exists(plane)), element: PhantomData }
    }

    fn gather<const TAPS: usize, const BACKWARD: bool>(&self, gather: &impl Gather<T::Real>) {
        let Args { axes: axes @ [down, _], band, .. } = self.args;
        let (top, height) = (thread::block_idx_y() * band, if BACKWARD { down.pixels } else { down.outputs });
        walk::<_, _, TAPS, BACKWARD>(gather, axes, (top..height.min(top + band), self.column));
    }

    /// Where each has its pixel at a place in `images`.
    fn addresses<X: Plain>(&self, images: &Images, [y, x]: [u32; 2]) -> [Global<X>; P] {
        let Self {
            first: [image, channel], args: Args { next_plane: [next_image, next_channel], .. }, ..
        } = *self;
        let (mut at, next) =
            (images.at::<X>([image, y, x, channel]), images.offset([*next_image, 0, 0, *next_channel]));
        from_fn(|_| {
            let this = if P > 1 { at.settled() } else { at };
            at = this.offset(next);
            this
        })
    }

    fn load<X: Plain>(&self, images: &Images, place: [u32; 2], exists: bool) -> Pixel<X, V, P> {
        let at = self.addresses::<X>(images, place);
        from_fn(|plane| at[plane].cast().load_if(exists & self.exist[plane], Plain::ZEROED))
    }

    fn store(&self, place @ [y, x]: [u32; 2], mut values: Pixel<T::Real, V, P>) {
        let Args { to, output, next_plane, .. } = self.args;
        if output.element != T::TYPE {
            // Otherwise each plane keeps its offset in registers, from row to row.
            let offset = |plane: usize| {
                let [image, channel] =
                    [0, 1].map(|i| thread::opaque(self.first[i]) + plane as u32 * next_plane[i]);
                to.offset([image, y, x, channel])
            };
            return (0..P)
                .filter(|&plane| self.exist[plane])
                .for_each(|plane| output.store(offset(plane), values[plane]));
        }
        if output.accumulate {
            let old = self.load::<T>(to, place, true).each(T::widen);
            values = from_fn(|plane| from_fn(|i| old[plane][i] + values[plane][i]));
        }
        let at = self.addresses::<T>(to, place);
        (0..P).for_each(|plane| at[plane].cast().store_if(self.exist[plane], T::round(values[plane])));
    }
}

/// It starts from this zero.
struct WeightedSum<'a, T: Float, const V: usize, const P: usize>(&'a Planes<'a, T, V, P>, T::Real);

impl<T: Float, const V: usize, const P: usize> Gather<T::Real> for WeightedSum<'_, T, V, P> {
    type Pixel = Pixel<T, V, P>;
    type Total = Pixel<T::Real, V, P>;

    fn start(&self) -> Self::Total {
        [[self.1; V]; P]
    }

    fn load(&self, place: [u32; 2], exists: bool) -> Self::Pixel {
        self.0.load(&self.0.args.from, place, exists)
    }

    fn add(&self, sums: &mut Self::Total, pixel: Self::Pixel, _: u32, weight: T::Real) {
        let pixel = pixel.each(T::widen);
        *sums = from_fn(|plane| from_fn(|i| pixel[plane][i].fma(weight, sums[plane][i])));
    }

    fn finish(&self, place: [u32; 2], mut sums: Self::Total, divisor: Option<T::Real>) {
        if let Some(divisor) = divisor.filter(|&divisor| divisor != T::Real::ONE) {
            // The remainder makes the mean of equal numbers exact.
            let reciprocal = divisor.recip();
            let divided = |sum: T::Real| match (sum * reciprocal, size_of::<T>()) {
                (estimate, 2) => estimate,
                (estimate, _) => select(
                    sum.abs() < T::Real::INFINITY,
                    estimate.fma(-divisor, sum).fma(reciprocal, estimate),
                    estimate,
                ),
            };
            sums = sums.each(|sums| sums.each(divided));
        }
        self.0.store(place, sums);
    }
}

/// As in PyTorch, it is the first of equal pixels, or the last NaN. With `TAPS` it writes which that is, and not its value.
struct Maximum<'a, T, const V: usize, const P: usize, const TAPS: bool>(&'a Planes<'a, T, V, P>);

impl<T: Float, const V: usize, const P: usize, const TAPS: bool> Gather<T::Real>
    for Maximum<'_, T, V, P, TAPS>
{
    type Pixel = Pixel<T, V, P>;
    type Total = (Pixel<T::Real, V, P>, Pixel<u32, V, P>);

    fn start(&self) -> Self::Total {
        ([[-T::Real::INFINITY; V]; P], [[0; V]; P])
    }

    fn load(&self, place: [u32; 2], exists: bool) -> Self::Pixel {
        self.0.load(&self.0.args.from, place, exists)
    }

    fn add(&self, (best, taps): &mut Self::Total, pixel: Self::Pixel, tap: u32, _: T::Real) {
        let pixel = pixel.each(T::widen);
        let wins = |plane: usize, i: usize| (pixel[plane][i] > best[plane][i]) | pixel[plane][i].is_nan();
        *taps = from_fn(|plane| from_fn(|i| if wins(plane, i) { tap } else { taps[plane][i] }));
        *best = from_fn(|plane| from_fn(|i| Real::max(best[plane][i], pixel[plane][i])));
    }

    fn finish(&self, place: [u32; 2], (best, taps): Self::Total, _: Option<T::Real>) {
        let Self(planes @ Planes { args, exist, .. }) = *self;
        if !TAPS {
            planes.store(place, best);
        } else if args.has_many_taps {
            let at = planes.addresses::<u32>(&args.taps, place);
            (0..P).filter(|&plane| exist[plane]).for_each(|plane| store_pack(at[plane], taps[plane]));
        } else {
            let at = planes.addresses::<u8>(&args.taps, place);
            (0..P)
                .for_each(|plane| at[plane].cast().store_if(exist[plane], taps[plane].each(|tap| tap as u8)));
        }
    }
}

struct MaximumBackward<'a, T, const V: usize, const P: usize>(&'a Planes<'a, T, V, P>);

impl<T: Float, const V: usize, const P: usize> Gather<T::Real> for MaximumBackward<'_, T, V, P> {
    /// `dy`, the taps unless there are many, and its place.
    type Pixel = (Pixel<T, V, P>, Pixel<u8, V, P>, [u32; 2]);
    type Total = Pixel<T::Real, V, P>;

    fn start(&self) -> Self::Total {
        [[T::Real::ZERO; V]; P]
    }

    fn load(&self, place: [u32; 2], exists: bool) -> Self::Pixel {
        let Self(planes @ Planes { args, .. }) = *self;
        (
            planes.load(&args.from, place, exists),
            planes.load(&args.taps, place, exists & !args.has_many_taps),
            place,
        )
    }

    fn add(&self, sums: &mut Self::Total, (dy, few, place): Self::Pixel, tap: u32, _: T::Real) {
        let (Self(planes @ Planes { args, exist, .. }), dy) = (self, dy.each(T::widen));
        let mut add = |taps: Pixel<u32, V, P>| {
            *sums = from_fn(|plane| {
                from_fn(|i| select(taps[plane][i] == tap, sums[plane][i] + dy[plane][i], sums[plane][i]))
            });
        };
        if args.has_many_taps {
            let at = planes.addresses::<u32>(&args.taps, place);
            add(from_fn(|plane| if exist[plane] { load_pack(at[plane]) } else { [0; V] }));
        } else {
            add(few.each(|taps| taps.each(u32::from)));
        }
    }

    fn finish(&self, place: [u32; 2], sums: Self::Total, _: Option<T::Real>) {
        self.0.store(place, sums);
    }
}

/// The body of a kernel with this `$share`, in which `$planes` are the thread's.
macro_rules! gathering {
    ($share:ident, $backward:literal, |$planes:ident: $T:ident| $gather:expr) => {
        |args| {
            let $planes = &Planes::<$T, { $share.0.lanes($T::TYPE) }, { planes($share) }>::own(args);
            $planes.gather::<{ $share.1.1 }, $backward>(&$gather)
        }
    };
}

kernels! {
    #![list(FAMILIES)]

    /// An average, or an interpolation.
    SUM = "resample": Family<Args, (Width, Share)> {
        types: [f16, bf16, f32, f64],
        variants: [
            packed = (Width::Packed, BROAD), packed_middling = (Width::Packed, MIDDLING), packed_deep = (Width::Packed, DEEP),
            single = (Width::Single, BROAD), single_middling = (Width::Single, MIDDLING), single_deep = (Width::Single, DEEP),
        ],
        bounds: Bounds { blocks_per_sm: if T::TYPE.size() < 8 { 4 } else { 3 }, ..BOUNDS },
        // A sum of negative zeros is one.
        body: gathering!(VARIANT, false, |own: T| WeightedSum(own, -<T as Float>::Real::ZERO)),
    }

    /// Its gradient.
    SUM_BACKWARD = "resample_backward": Family<Args, (Width, Share)> {
        types: [f16, bf16, f32, f64],
        variants: [
            packed = (Width::Packed, BROAD), packed_middling = (Width::Packed, MIDDLING),
            single = (Width::Single, BROAD), single_middling = (Width::Single, MIDDLING),
        ],
        bounds: Bounds { blocks_per_sm: backward_blocks(T::TYPE, VARIANT.1), ..BOUNDS },
        body: gathering!(VARIANT, true, |own: T| WeightedSum(own, Real::ZERO)),
    }

    /// A maximum.
    MAX = "max_pool": Family<Args, (Width, Share)> {
        types: [f16, bf16, f32, f64],
        variants: [packed = (Width::Packed, MAXIMUM), single = (Width::Single, MAXIMUM)],
        bounds: BOUNDS,
        body: gathering!(VARIANT, false, |own: T| Maximum::<_, _, _, false>(own)),
    }

    /// Which tap it is.
    MAX_TAPS = "max_pool_taps": Family<Args, (Width, Share)> {
        types: [f16, bf16, f32, f64],
        variants: [packed = (Width::Packed, MAXIMUM), single = (Width::Single, MAXIMUM)],
        bounds: BOUNDS,
        body: gathering!(VARIANT, false, |own: T| Maximum::<_, _, _, true>(own)),
    }

    /// Its gradient, given those.
    MAX_BACKWARD = "max_pool_backward": Family<Args, (Width, Share)> {
        types: [f16, bf16, f32, f64],
        variants: [packed = (Width::Packed, SLIM), single = (Width::Single, SLIM)],
        bounds: Bounds { blocks_per_sm: 3, ..BOUNDS },
        body: gathering!(VARIANT, true, |own: T| MaximumBackward(own)),
    }
}
