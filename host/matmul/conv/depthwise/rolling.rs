//! The kernels for small, square windows over 16-bit images.

use super::{by_taps, in_partials, sets_of};
use crate::Result;
use crate::matmul::conv::pass::Ending;
use warpsmith_blocks::gemm::conv::depthwise::rolling::{Args, Bands, Form, GradientArgs, STRIP, THREADS};
use warpsmith_blocks::gemm::epilogue::Matrix;
use warpsmith_blocks::image::Sweep;
use warpsmith_kernels::matmul::conv::{ROLLING, ROLLING_GRADIENT};
use warpsmith_runtime::kit::{Call, Operand, Slide};
use warpsmith_simt::{Bounds, Geometry};

/// A band's start takes about as long as this many steps.
const STEPS_TO_START: usize = 3;

/// Whether the kernels can reach the channels of `images`, in packs of so many `lanes`.
fn is_in_reach(images: &Operand, lanes: usize) -> bool {
    images.has_whole_packs(lanes) && images.layout.strides[2] < 1 << 31
}

fn to_read(call: &mut Call, images: &Operand, lanes: usize) -> Result<Operand> {
    if is_in_reach(images, lanes) { Ok(*images) } else { call.dense_copy(images) }
}

fn resident_blocks(call: &Call, bounds: Bounds) -> usize {
    (bounds.blocks_per_sm * call.multiprocessors()) as usize
}

/// Windows that have such kernels.
#[derive(Clone, Copy)]
pub struct Rolling {
    form: Form,
    is_transposed: bool,
    /// Where the first starts, in taps.
    first: [i32; 2],
}

impl Rolling {
    /// For these `slides` over `images` or, if it `is_transposed`, over the result.
    pub fn of(slides: [Slide; 2], images: &Operand, is_transposed: bool) -> Option<Self> {
        let [Slide { kernel: taps, stride, .. }, _] = slides;
        let (stride, spread) = if is_transposed { (1, stride) } else { (stride, 1) };
        let form = Form { taps, stride, spread };
        let fits = images.dtype.size() == 2
            && ROLLING.variants().any(|&variant| variant == form)
            && images.shape()[3].is_multiple_of(form.lanes())
            && slides
                .iter()
                .all(|slide| (slide.kernel, slide.stride, slide.dilation) == (taps, stride * spread, 1));
        let first = |Slide { padding, .. }| {
            if is_transposed { padding as i32 - (taps as i32 - 1) } else { -(padding as i32) }
        };
        fits.then(|| Self { form, is_transposed, first: slides.map(first) })
    }

    /// Whether the kernels have this `ending`, after a product of `images`.
    pub fn can_end(ending: &Ending, images: &Operand) -> bool {
        ending.residual.is_none() && !ending.out.accumulate && ending.out.dtype == images.dtype
    }

    /// The bands that take the least time, where the device has `room` for so many strips of all channels at once. Also
    /// the strips of a row, and the bands of an image.
    fn bands(&self, images: &Operand, results: &Operand, room: usize) -> (Bands, [usize; 2]) {
        let (form, spread) = (self.form, self.form.spread as i32);
        let sides = |operand: &Operand| [1, 2].map(|axis| operand.shape()[axis] as u32);
        let (skipped, windows) = (self.first.map(|first| first.rem_euclid(spread) as u32), sides(results));
        let (height, strips) =
            (skipped[0] + windows[0], ((skipped[1] + windows[1]) as usize).div_ceil(STRIP));
        let cost = |&rows: &u32| {
            let waves = (images.shape()[0] * strips * height.div_ceil(rows) as usize).div_ceil(room.max(1));
            waves * (form.steps(rows) as usize + STEPS_TO_START)
        };
        let choices =
            (1..=height.min(64)).map(|bands| height.div_ceil(bands).next_multiple_of(spread as u32));
        let rows = choices.min_by_key(cost).expect("the result is not empty");
        let bands = Bands {
            images: images.images(),
            size: sides(images),
            first: self.first.map(|first| first.div_euclid(spread)),
            results: results.images(),
            skipped,
            windows,
            rows,
        };
        (bands, [strips, height.div_ceil(rows) as usize])
    }

    pub fn convolve(
        &self,
        call: &mut Call,
        images: &Operand,
        weight: &Operand,
        ending: Ending,
    ) -> Result<()> {
        let (lanes, Ending { out, bias, activation, .. }) = (self.form.lanes(), ending);
        let (images, weight, packs) =
            (to_read(call, images, lanes)?, by_taps(call, weight)?, out.shape()[3] / lanes);
        let out = if is_in_reach(&out, lanes) { out } else { call.staged(&out, false)? };
        let (bands, [strips, count]) =
            self.bands(&images, &out, resident_blocks(call, self.form.bounds()) * THREADS as usize / packs);
        let args = Args {
            bands,
            weight: weight.images(),
            is_reversed: self.is_transposed,
            bias: bias.map_or(Matrix::NONE, |bias| bias.matrix(images.dtype)),
            activation,
            sweep: Sweep::new([packs, strips, count], out.shape()[0]),
        };
        let geometry = Geometry::new(call.blocks(args.sweep.count().div_ceil(THREADS as usize))?, THREADS);
        // SAFETY: the kernel reads only pixels of the images and taps of the weight, and each element of the result is in one band.
        unsafe { call.launch(ROLLING.get(images.dtype.on_device(), self.form), geometry, &args) }
    }

    pub fn weight_gradient(
        &self,
        call: &mut Call,
        dy: &Operand,
        x: &Operand,
        dweight: &Operand,
    ) -> Result<()> {
        let (sets, together) = sets_of(dy.shape()[3], self.form.lanes());
        let (dy, x) = (to_read(call, dy, self.form.lanes())?, to_read(call, x, self.form.lanes())?);
        let (room, members) = (
            (resident_blocks(call, self.form.gradient_bounds()) / sets).max(1),
            (THREADS / together) as usize,
        );
        let (bands, inner) = self.bands(&x, &dy, room * members);
        let sweep = Sweep::new(inner, dy.shape()[0]);
        let splits = room.min(sweep.count().div_ceil(members));
        in_partials(call, [&dy, dweight], (splits, together), |call, partials| {
            let geometry = Geometry::new((sets as u32, splits as u32, 1), THREADS)
                .with_shared_bytes(self.form.gradient_shared_bytes());
            let kernel = ROLLING_GRADIENT.get(dy.dtype.on_device(), self.form);
            // SAFETY: the kernel reads only pixels of the images, and each partial sum is one block's.
            unsafe { call.launch(kernel, geometry, &GradientArgs { bands, sweep, partials }) }
        })
    }
}
