//! Depthwise convolution of 16-bit images with a small, square window.
//!
//! A thread keeps all taps in its registers, and rolls down a *band* of rows. It loads and widens each row of pixels
//! once, for all the rows of windows that are *open*: those that have begun and not yet ended.

use super::Partials;
use crate::activation::Activation;
use crate::element::Float;
use crate::gemm::epilogue::Matrix;
use crate::gemm::epilogue::staged::Run;
use crate::image::{Images, Sweep};
use crate::real::Real;
use core::mem::replace;
use core::ops::Range;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

/// Threads in a block.
pub const THREADS: u32 = 128;
/// The windows of a strip.
pub const STRIP: usize = 4;
/// The most rows of pixels in a step, and the most pixels of a strip in each.
const MOST_PIXELS: [usize; 2] = [2, 11];
/// Registers hold the next step's pixels, and L2 those of this many steps later.
const STEPS_AHEAD: u32 = 2;

/// The windows of a kernel, along both axes. The stride or the spread is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// Those of a window.
    pub taps: usize,
    /// The taps from one window to the next.
    pub stride: usize,
    /// The taps from one pixel to the next. With 2, it is the input's gradient for a stride of 2.
    pub spread: usize,
}

impl Form {
    /// The channels of a thread.
    pub const fn lanes(self) -> usize {
        if self.taps <= 3 { 4 } else { 2 }
    }

    /// The launch bounds.
    pub const fn bounds(self) -> Bounds {
        let blocks = match (self.taps, self.stride) {
            (..=5, 1) => 4,
            (..=5, _) => 3,
            _ => 2,
        };
        Bounds::new(Arch::Sm80, THREADS, blocks)
    }

    /// Those of the weight's gradient.
    pub const fn gradient_bounds(self) -> Bounds {
        Bounds::new(Arch::Sm80, THREADS, if self.taps <= 5 && self.stride == 1 { 3 } else { 2 })
    }

    /// Its shared memory.
    pub const fn gradient_shared_bytes(self) -> u32 {
        THREADS * (self.taps * self.taps * self.lanes() * size_of::<f32>()) as u32
    }

    /// The steps for a band of so many `rows`. Each takes `stride` rows of pixels, and ends `spread` rows of windows.
    pub const fn steps(self, rows: u32) -> u32 {
        (rows + self.open_rows() as u32 - 1).div_ceil(self.spread as u32)
    }

    const fn open_rows(self) -> usize {
        self.taps.div_ceil(self.stride)
    }

    const fn pixels_across(self) -> usize {
        ((STRIP - 1) * self.stride + self.taps - 1) / self.spread + 1
    }

    /// The tap of a `window` that lies so many taps `after` the first window's start.
    fn tap(self, after: usize, window: usize) -> Option<usize> {
        after.checked_sub(window * self.stride).filter(|&tap| tap < self.taps)
    }

    /// Shows `visit` each term of a step: its tap, its open row and window, and its pixel.
    fn for_each_term<T: Float<Real = f32>, const V: usize>(
        self,
        pixels: &Pixels<T, V>,
        mut visit: impl FnMut([usize; 2], [usize; 2], [f32; V]),
    ) {
        for (row, pixels) in pixels[..self.stride].iter().enumerate() {
            for (column, pixel) in pixels[..self.pixels_across()].iter().enumerate() {
                let pixel = T::widen(*pixel);
                for open in 0..self.open_rows() {
                    let Some(down) = self.tap(row + (self.open_rows() - 1) * self.stride, open) else {
                        continue;
                    };
                    for window in 0..STRIP {
                        if let Some(across) = self.tap(column * self.spread, window) {
                            visit([down, across], [open, window], pixel);
                        }
                    }
                }
            }
        }
    }
}

type Pixels<T, const V: usize> = [[[T; V]; MOST_PIXELS[1]]; MOST_PIXELS[0]];

/// The windows over some images. Each pair is down, and across.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Bands {
    /// Their channels are whole, aligned packs, and their columns less than 2^32 bytes apart.
    pub images: Images,
    /// The pixels of an image.
    pub size: [u32; 2],
    /// The pixel at which the first window starts.
    pub first: [i32; 2],
    /// Has a pixel for each window that exists, laid out likewise.
    pub results: Images,
    /// Where those begin. The first window must start at a pixel, so with a spread it may be made up.
    pub skipped: [u32; 2],
    /// How many exist.
    pub windows: [u32; 2],
    /// The rows of windows in a band: a multiple of the spread.
    pub rows: u32,
}

/// One thread's channels of some neighbouring columns of an image.
#[derive(Clone, Copy)]
struct Columns<T, const V: usize> {
    /// In the image's first row, where they may start in the padding.
    start: Global<[T; V]>,
    /// Bytes from one row to the next, and from one column to the next.
    strides: (usize, u32),
    height: u32,
    /// A bit for each that is inside the image.
    inside: u32,
}

impl<T: Plain, const V: usize> Columns<T, V> {
    fn new(images: &Images, [height, width]: [u32; 2], [image, left, channel]: [u32; 3]) -> Self {
        let strides = (
            images.strides[1].wrapping_mul(size_of::<T>()),
            images.strides[2].wrapping_mul(size_of::<T>()) as u32,
        );
        let start = images.at::<T>([image, 0, 0, 0]).offset(channel as usize).cast::<u8>();
        let start =
            start.offset((left.cast_signed() as usize).wrapping_mul(strides.1 as usize)).cast().settled();
        let bit = |column: u32| u32::from(left.wrapping_add(column) < width) << column;
        Self { start, strides, height, inside: (0..MOST_PIXELS[1] as u32).map(bit).sum() }
    }

    /// For each column, its pixel in a `row`, and whether that exists and `is_wanted`.
    fn row(&self, row: u32, is_wanted: bool) -> impl Fn(u32) -> (Global<[T; V]>, bool) {
        let start = self.start.cast::<u8>().offset((row as usize).wrapping_mul(self.strides.0)).cast();
        let inside = thread::opaque(if is_wanted && row < self.height { self.inside } else { 0 });
        // LLVM would shift the bit down, in two instructions more.
        move |column| (start.stepped(column, self.strides.1), thread::opaque(inside & 1 << column) != 0)
    }

    fn load<const N: usize>(&self, row: u32, is_wanted: bool, count: usize) -> [[T; V]; N] {
        let pixel = self.row(row, is_wanted);
        from_fn(|column| match pixel(column as u32) {
            (at, exists) if column < count => at.load_if(exists, Plain::ZEROED),
            _ => Plain::ZEROED,
        })
    }

    /// Threads that share a sector of each pixel fetch one of so many `columns` each.
    fn prefetch(&self, row: u32, is_wanted: bool, columns: Range<u32>) {
        let (at, exists) =
            self.row(row, is_wanted)(columns.start + thread::thread_idx_x() % columns.len() as u32);
        at.prefetch_if(exists);
    }
}

/// One thread's windows.
struct Band<T, const V: usize> {
    form: Form,
    pixels: Columns<T, V>,
    results: Columns<T, V>,
    /// Its first row of each.
    top: [u32; 2],
    /// Those of its windows.
    rows: u32,
}

impl<T: Plain, const V: usize> Band<T, V> {
    fn new(of: &Bands, form: Form, [image, band, strip, channel]: [u32; 4]) -> Self {
        let corner = [band * of.rows, strip * STRIP as u32];
        let pixel = |axis: usize| {
            (corner[axis] * form.stride as u32 / form.spread as u32).wrapping_add_signed(of.first[axis])
        };
        let result = |axis: usize| corner[axis].wrapping_sub(of.skipped[axis]);
        Self {
            form,
            pixels: Columns::new(&of.images, of.size, [image, pixel(1), channel]),
            results: Columns::new(&of.results, of.windows, [image, result(1), channel]),
            top: [pixel(0), result(0)],
            rows: of.rows.min(of.skipped[0] + of.windows[0] - corner[0]),
        }
    }

    /// For each step, shows `visit` which of the band's rows is the oldest open one, and the pixels.
    fn roll(&self, prefetches: bool, mut visit: impl FnMut(u32, &Pixels<T, V>)) {
        let (form, steps) = (self.form, self.form.steps(self.rows));
        let row = |step: u32, row: usize| self.top[0].wrapping_add(step * form.stride as u32 + row as u32);
        let count = |row| if row < form.stride { form.pixels_across() } else { 0 };
        let load = |step| from_fn(|i| self.pixels.load(row(step, i), step < steps, count(i)));
        let (halo, own) = (((form.taps - 1) / form.spread / 2) as u32, (STRIP / form.spread) as u32);
        let prefetch = |step| {
            if prefetches {
                self.pixels.prefetch(row(step, 0), step < steps, halo..halo + own)
            }
        };
        let mut next = load(0);
        (1..STEPS_AHEAD).for_each(prefetch);
        for step in 0..steps {
            let pixels = replace(&mut next, load(step + 1));
            prefetch(step + STEPS_AHEAD);
            visit((step * form.spread as u32).wrapping_sub(form.open_rows() as u32 - 1), &pixels);
        }
    }
}

/// The arguments of a convolution, or of its input's gradient.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The input and the result.
    pub bands: Bands,
    /// One image, with a pixel for each tap, in the same packs.
    pub weight: Images,
    /// Whether its first tap is a window's last.
    pub is_reversed: bool,
    /// A vector, which may be absent.
    pub bias: Matrix,
    /// What follows it.
    pub activation: Activation,
    /// Over the packs, the strips of a row, the bands, and the images.
    pub sweep: Sweep<3>,
}

/// The body of a kernel whose `form` has `K` taps. `N` is `STRIP V`.
pub fn convolve<T: Float<Real = f32>, const V: usize, const K: usize, const N: usize>(
    args: &Args,
    form: Form,
) {
    let Some(([pack, strip, band], image)) = args.sweep.own() else { return };
    let channel = pack * V as u32;
    let band = Band::<T, V>::new(&args.bands, form, [image, band, strip, channel]);
    let mirrored = |tap: usize| if args.is_reversed { K - 1 - tap } else { tap } as u32;
    let weight =
        |down, across| args.weight.at::<T>([0, mirrored(down), mirrored(across), 0]).offset(channel as usize);
    let weights: [[[f32; V]; K]; K] =
        from_fn(|down| from_fn(|across| T::widen(weight(down, across).cast().load())));
    let of_bias = Run { first: [0, 0, 0, channel as usize], step: 0, count: args.bias.is_present().into() };
    let fresh = [args.bias.get::<T, V, 1>(of_bias)[0]; STRIP];

    let mut sums = [fresh; K];
    // With a stride, enough bytes are under way without a prefetch.
    band.roll(form.stride == 1, |oldest, pixels| {
        form.for_each_term(pixels, |[down, across], [open, window], pixel| {
            sums[open][window] = from_fn(|i| pixel[i].fma(weights[down][across][i], sums[open][window][i]));
        });
        for (open, ended) in (0..).zip(&sums[..form.spread]) {
            let (row, ended) = (oldest.wrapping_add(open), ended.as_flattened());
            let values = args.activation.apply::<f32, N>(from_fn(|i| ended[i]), true);
            let result = band.results.row(band.top[1].wrapping_add(row), row < band.rows);
            for window in 0..STRIP {
                let (at, exists) = result(window as u32);
                at.store_if(exists, T::round(from_fn(|i| values[window * V + i])));
            }
        }
        sums = from_fn(
            |open| if open + form.spread < form.open_rows() { sums[open + form.spread] } else { fresh },
        );
    });
}

/// The arguments of the weight's gradient.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct GradientArgs {
    /// The input, and `dy` as the results.
    pub bands: Bands,
    /// Over the strips of a row, the bands, and the images.
    pub sweep: Sweep<2>,
    /// Where the sums go.
    pub partials: Partials,
}

/// The body of that kernel, which has no spread. Windows outside a band count with a `dy` of 0, so an infinite pixel
/// may make NaN of any tap of its channel.
pub fn weight_gradient<T: Float<Real = f32>, const V: usize, const K: usize>(
    args: &GradientArgs,
    form: Form,
) {
    args.partials.sum::<f32, V, K>(THREADS, [0; 2], args.sweep.count(), |index, channel, sums| {
        let ([strip, band], image) = args.sweep.nth(index);
        let (band, newest) =
            (Band::<T, V>::new(&args.bands, form, [image, band, strip, channel]), form.open_rows() - 1);
        let load = |row| band.results.load::<STRIP>(band.top[1] + row, row < band.rows, STRIP);
        let prefetch = |row| band.results.prefetch(band.top[1] + row, row < band.rows, 0..STRIP as u32);
        (1..STEPS_AHEAD).for_each(prefetch);
        let (mut dy, mut next) = ([[[0.0; V]; STRIP]; K], load(0));
        // Prefetching both inputs is slower.
        band.roll(false, |oldest, pixels| {
            let row = oldest.wrapping_add(newest as u32);
            let begun = replace(&mut next, load(row + 1)).each(T::widen);
            prefetch(row + STEPS_AHEAD);
            dy = from_fn(|open| if open < newest { dy[open + 1] } else { begun });
            form.for_each_term(pixels, |[down, across], [open, window], pixel| {
                sums[down][across] = from_fn(|i| pixel[i].fma(dy[open][window][i], sums[down][across][i]));
            });
        });
    });
}
