//! Pooling and upsampling. Each output is a weighted sum of a rectangle of pixels, or their maximum, and each pixel's gradient
//! is gathered from the outputs that read it.
//!
//! Finding those takes more instructions than a pack's arithmetic, so a thread has the same place in several *planes*: packs
//! of channels, in one image or in several.

pub mod axis;

use axis::Axis;
use warpsmith_blocks::element::{Element, Float};
use warpsmith_blocks::image::{Images, Sweep};
use warpsmith_blocks::kernels;
use warpsmith_blocks::output::{Output, load_pack, store_pack};
use warpsmith_blocks::real::{Real, select};
use warpsmith_blocks::walk::Width;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Arch, Bounds, Global, Plain};

/// Threads in a block.
pub const THREADS: u32 = 128;
const BOUNDS: Bounds = Bounds::new(Arch::Sm80, THREADS, 4);

/// A thread's planes, and the taps of a row that it loads together.
pub type Share = (usize, usize);
/// For a small rectangle.
pub const BROAD: Share = (4, 2);
/// For one with long rows.
pub const DEEP: Share = (1, 8);
/// For a maximum, which keeps its place too.
pub const MAXIMUM: Share = (2, 3);
/// For its gradient, which loads those places beside `dy`.
pub const SLIM: Share = (2, 2);

/// The arguments of all these kernels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The input, or in a backward pass `dy`.
    pub from: Images,
    /// What they write. A search for the maxima writes only the `taps`.
    pub to: Images,
    /// How they write it.
    pub output: Output,
    /// For each output of a maximum, which of its taps that is. They may be absent in a forward pass.
    pub taps: Images,
    /// Whether those are `u32`, and not `u8`.
    pub has_many_taps: bool,
    /// Down and across.
    pub axes: [Axis; 2],
    /// Over the packs of channels, columns, rows and images, or if it is `planar` over the columns, rows, packs and images.
    pub sweep: Sweep<3>,
    /// Whether the pixels of a channel lie together.
    pub is_planar: bool,
    /// The images and the channels that there are.
    pub planes: [u32; 2],
    /// Those from one of a thread's planes to the next.
    pub next_plane: [u32; 2],
}

/// A thread's `P` planes of `V` channels.
struct Planes<'a, const V: usize, const P: usize> {
    args: &'a Args,
    /// The first one's image and channel.
    first: [u32; 2],
    exist: [bool; P],
}

impl<'a, const V: usize, const P: usize> Planes<'a, V, P> {
    /// And its place in them.
    fn own(args: &'a Args) -> Option<(Self, [u32; 2])> {
        let ([a, b, c], image) = args.sweep.own()?;
        let [pack, x, y] = if args.is_planar { [c, a, b] } else { [a, b, c] };
        let first = [image, pack * V as u32];
        let exist =
            from_fn(|plane| (0..2).all(|i| first[i] + plane as u32 * args.next_plane[i] < args.planes[i]));
        Some((Self { args, first, exist }, [y, x]))
    }

    /// Where each has its pixel at a place in `images`.
    fn offsets(&self, images: &Images, [y, x]: [u32; 2]) -> [usize; P] {
        let (first, next) = (
            images.offset([self.first[0], y, x, self.first[1]]),
            images.offset([self.args.next_plane[0], 0, 0, self.args.next_plane[1]]),
        );
        from_fn(|plane| first.wrapping_add(plane * next))
    }

    fn load<T: Plain>(&self, images: &Images, place: [u32; 2], exists: bool) -> [[T; V]; P] {
        let offsets = self.offsets(images, place);
        from_fn(|plane| {
            images
                .start
                .cast::<T>()
                .offset(offsets[plane])
                .cast()
                .load_if(exists & self.exist[plane], Plain::ZEROED)
        })
    }

    fn store<R: Float<Real = R>>(&self, place: [u32; 2], values: [[R; V]; P]) {
        let (output, offsets) = (self.args.output, self.offsets(&self.args.to, place));
        (0..P)
            .filter(|&plane| self.exist[plane])
            .for_each(|plane| output.store(offsets[plane], values[plane]));
    }

    fn taps_at<X: Plain>(&self, offset: usize) -> Global<X> {
        self.args.taps.start.cast().offset(offset)
    }
}

fn add_scaled<T: Float, const V: usize, const P: usize>(
    sums: &mut [[T::Real; V]; P],
    pixels: [[T; V]; P],
    weight: T::Real,
) {
    let pixels = pixels.each(T::widen);
    *sums = from_fn(|plane| from_fn(|i| pixels[plane][i].fma(weight, sums[plane][i])));
}

fn weighted_sum<T: Float, const V: usize, const P: usize, const TAPS: usize>(args: &Args) {
    let Some((planes, place)) = Planes::<V, P>::own(args) else { return };
    let [down, across] = [0, 1].map(|axis| args.axes[axis].reach::<T::Real>(place[axis]));
    let [row_step, step] = [0, 1].map(|axis| args.axes[axis].dilation.divisor);
    let (mut sums, mut row, mut left) = ([[-T::Real::ZERO; V]; P], 0, 0);
    while row < down.count {
        let at = |tap: u32| [down.first + row * row_step, across.first.wrapping_add(tap.wrapping_mul(step))];
        let pixels: [_; TAPS] =
            from_fn(|i| planes.load::<T>(&args.from, at(left + i as u32), left + (i as u32) < across.count));
        for (tap, &pixels) in (left..).zip(&pixels) {
            if tap < across.count {
                add_scaled(&mut sums, pixels, down.weight(row) * across.weight(tap));
            }
        }
        (row, left) =
            if left + (TAPS as u32) < across.count { (row, left + TAPS as u32) } else { (row + 1, 0) };
    }
    let divisor = down.divisor * across.divisor;
    if divisor != T::Real::ONE {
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
    planes.store(place, sums);
}

/// Shows `visit` what `load` gives for each output that reads the pixel at `place`, with that tap's index and its share.
fn for_readers<R: Real, X: Copy, const TAPS: usize>(
    [down, across]: &[Axis; 2],
    [y, x]: [u32; 2],
    load: impl Fn([u32; 2], bool) -> X,
    mut visit: impl FnMut(X, u32, R),
) {
    let ((top, rows), (first, columns), mut left) = (down.readers(y), across.readers(x), 0);
    while left < columns {
        let taps: [_; TAPS] = from_fn(|i| {
            let (tap, share) = across.tap::<R>(first + (left + i as u32).min(columns - 1), x);
            (tap.filter(|_| left + (i as u32) < columns), share)
        });
        for row in top..top + rows {
            let loaded: [_; TAPS] = from_fn(|i| load([row, first + left + i as u32], taps[i].0.is_some()));
            let (Some(of_row), row_share) = down.tap::<R>(row, y) else { continue };
            for (&loaded, &(tap, share)) in loaded.iter().zip(&taps) {
                if let Some(tap) = tap {
                    visit(loaded, of_row * across.kernel + tap, row_share * share)
                }
            }
        }
        left += TAPS as u32;
    }
}

fn weighted_sum_backward<T: Float, const V: usize, const P: usize, const TAPS: usize>(args: &Args) {
    let Some((planes, place)) = Planes::<V, P>::own(args) else { return };
    let (mut sums, load) =
        ([[T::Real::ZERO; V]; P], |output, exists| planes.load::<T>(&args.from, output, exists));
    for_readers::<_, _, TAPS>(&args.axes, place, load, |dy, _, share| add_scaled(&mut sums, dy, share));
    planes.store(place, sums);
}

/// As in PyTorch, it is the first of equal pixels, or the last NaN.
fn maximum<T: Float, const V: usize, const P: usize, const TAPS: usize>(args: &Args, gives_taps: bool) {
    let Some((planes, place)) = Planes::<V, P>::own(args) else { return };
    let [down, across] = [0, 1].map(|axis| args.axes[axis].reach::<T::Real>(place[axis]));
    let [row_step, step] = [0, 1].map(|axis| args.axes[axis].dilation.divisor);
    let (mut best, mut taps, mut row, mut left) = ([[-T::Real::INFINITY; V]; P], [[0u32; V]; P], 0, 0);
    while row < down.count && across.count > 0 {
        // The last tap stands in for those past it.
        let tap = |i: usize| (left + i as u32).min(across.count - 1);
        let pixels: [_; TAPS] = from_fn(|i| {
            planes.load::<T>(&args.from, [down.first + row * row_step, across.first + tap(i) * step], true)
        });
        for (i, pixels) in pixels.iter().enumerate() {
            let (pixels, index) = (pixels.each(T::widen), row * args.axes[1].kernel + tap(i));
            let wins = |plane: usize, lane: usize| {
                (pixels[plane][lane] > best[plane][lane]) | pixels[plane][lane].is_nan()
            };
            taps = from_fn(|plane| from_fn(|lane| if wins(plane, lane) { index } else { taps[plane][lane] }));
            best = from_fn(|plane| from_fn(|lane| Real::max(best[plane][lane], pixels[plane][lane])));
        }
        (row, left) =
            if left + (TAPS as u32) < across.count { (row, left + TAPS as u32) } else { (row + 1, 0) };
    }
    if !gives_taps {
        return planes.store(place, best);
    }
    for (plane, &offset) in planes.offsets(&args.taps, place).iter().enumerate() {
        match args.has_many_taps {
            _ if !planes.exist[plane] => {}
            true => store_pack(planes.taps_at(offset), taps[plane]),
            false => store_pack(planes.taps_at(offset), taps[plane].each(|tap| tap as u8)),
        }
    }
}

fn maximum_backward<T: Float, const V: usize, const P: usize, const TAPS: usize>(args: &Args) {
    let Some((planes, place)) = Planes::<V, P>::own(args) else { return };
    let load = |output, exists: bool| {
        let few = planes.load::<u8>(&args.taps, output, exists & !args.has_many_taps);
        (planes.load::<T>(&args.from, output, exists), few, output)
    };
    let mut sums = [[T::Real::ZERO; V]; P];
    for_readers::<T::Real, _, TAPS>(&args.axes, place, load, |(dy, few, output), tap, _| {
        for plane in 0..P {
            let taps = match args.has_many_taps && planes.exist[plane] {
                true => load_pack(planes.taps_at(planes.offsets(&args.taps, output)[plane])),
                false => few[plane].each(u32::from),
            };
            let dy = T::widen(dy[plane]);
            sums[plane] = from_fn(|i| select(taps[i] == tap, sums[plane][i] + dy[i], sums[plane][i]));
        }
    });
    planes.store(place, sums);
}

kernels! {
    #![list(FAMILIES)]

    /// An average, or an interpolation.
    SUM = "resample": Family<Args, (Width, Share)> {
        types: [f16, bf16, f32, f64],
        variants: [
            packed = (Width::Packed, BROAD), single = (Width::Single, BROAD),
            packed_deep = (Width::Packed, DEEP), single_deep = (Width::Single, DEEP),
        ],
        bounds: BOUNDS,
        body: weighted_sum::<T, { VARIANT.0.lanes(T::TYPE) }, { VARIANT.1.0 }, { VARIANT.1.1 }>,
    }

    /// Its gradient.
    SUM_BACKWARD = "resample_backward": Family<Args, (Width, Share)> {
        types: [f16, bf16, f32, f64],
        variants: [packed = (Width::Packed, BROAD), single = (Width::Single, BROAD)],
        bounds: Bounds { blocks_per_sm: 3, ..BOUNDS },
        body: weighted_sum_backward::<T, { VARIANT.0.lanes(T::TYPE) }, { VARIANT.1.0 }, { VARIANT.1.1 }>,
    }

    /// A maximum.
    MAX = "max_pool": Family<Args, (Width, Share)> {
        types: [f16, bf16, f32, f64],
        variants: [packed = (Width::Packed, MAXIMUM), single = (Width::Single, MAXIMUM)],
        bounds: BOUNDS,
        body: |args| maximum::<T, { VARIANT.0.lanes(T::TYPE) }, { VARIANT.1.0 }, { VARIANT.1.1 }>(args, false),
    }

    /// Which tap it is.
    MAX_TAPS = "max_pool_taps": Family<Args, (Width, Share)> {
        types: [f16, bf16, f32, f64],
        variants: [packed = (Width::Packed, MAXIMUM), single = (Width::Single, MAXIMUM)],
        bounds: BOUNDS,
        body: |args| maximum::<T, { VARIANT.0.lanes(T::TYPE) }, { VARIANT.1.0 }, { VARIANT.1.1 }>(args, true),
    }

    /// Its gradient, given those.
    MAX_BACKWARD = "max_pool_backward": Family<Args, (Width, Share)> {
        types: [f16, bf16, f32, f64],
        variants: [packed = (Width::Packed, SLIM), single = (Width::Single, SLIM)],
        bounds: Bounds { blocks_per_sm: 3, ..BOUNDS },
        body: maximum_backward::<T, { VARIANT.0.lanes(T::TYPE) }, { VARIANT.1.0 }, { VARIANT.1.1 }>,
    }
}
