//! Unfolding images into columns, so that a convolution is a matmul, and folding them back.

use crate::{Element, Error, Float, Gradient, Result, Stream, Tensor, View, ViewMut, Window};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::walk::Width;
use warpsmith_kernels::im2col::{
    Ahead, Args, FOLD, Planes, Span, THREADS, UNFOLD, planes_a_thread, windows_a_thread,
};
use warpsmith_runtime::kit::{Call, Dims, Layout, Operand, RawGradient, RawView, Slide, allocating};
use warpsmith_simt::Geometry;

/// Threads for each multiprocessor that keep it busy for some waves.
const THREADS_TO_FILL: usize = 2048;

/// Each position of `window` over the images `x`, as a column: PyTorch's `unfold`.
///
/// `x` is `[N, C, H, W]`, and the result `[N, C * kh * kw, L]`, where `L` is the product of
/// [`Window::output_size`]. An `x` whose channels are unevenly spaced goes through a dense copy.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1, 2, 3, 4, 5, 6], [1, 1, 2, 3])?;
/// let columns = im2col(&stream, &x, Window::new([2, 2]))?;
/// assert_eq!(columns.shape(), [1, 4, 2]);
/// assert_eq!(stream.download(&columns)?, [1, 2, 2, 3, 4, 5, 5, 6]);
/// # Ok::<(), Error>(())
/// ```
pub fn im2col<'a, T: Element>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    window: Window,
) -> Result<Tensor<T>> {
    let x = x.into();
    let shape = Unfolding::new("im2col", "x", x.shape(), window)?.columns;
    allocating(stream, "im2col", &shape, |y| im2col_into(stream, x, window, y))
}

/// Writes [`im2col`] into `y`.
pub fn im2col_into<'a, T: Element>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    window: Window,
    y: impl Into<ViewMut<'a, T>>,
) -> Result<()> {
    unfold(stream, x.into().raw(), window, y.into().raw())
}

/// Adds up the columns `x` into images of `size`: PyTorch's `fold`, and the backward pass of [`im2col`].
///
/// `x` is `[N, C * kh * kw, L]`, and the result `[N, C, H, W]`. Each pixel is summed in f32 (f64 for f64), in a
/// fixed order, and rounded once. An `x` that is not dense goes through a dense copy.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let columns = stream.upload(&[1.0f32; 8], [1, 4, 2])?;
/// let image = col2im(&stream, &columns, Window::new([2, 2]), [2, 3])?;
/// assert_eq!(stream.download(&image)?, [1.0, 2.0, 1.0, 1.0, 2.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn col2im<'a, T: Float>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    window: Window,
    size: [usize; 2],
) -> Result<Tensor<T>> {
    let x = x.into();
    allocating(stream, "col2im", &images_shape(x.shape(), size, window)?, |y| {
        col2im_into(stream, x, window, y)
    })
}

/// Writes [`col2im`] into `y`, whose shape gives the size.
pub fn col2im_into<'a, T: Float>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    window: Window,
    y: impl Into<Gradient<'a, T>>,
) -> Result<()> {
    fold(stream, x.into().raw(), window, y.into().raw())
}

fn images_shape(columns: &[usize], size: [usize; 2], window: Window) -> Result<[usize; 4]> {
    let [_, taps, windows] = Unfolding::new("col2im", "size", &[1, 1, size[0], size[1]], window)?.columns;
    match *columns {
        [batch, rows, len] if rows.is_multiple_of(taps) && len == windows => {
            Ok([batch, rows / taps, size[0], size[1]])
        }
        _ => Err(Error::invalid(
            "col2im",
            "x",
            format!("shape [N, C * {taps}, {windows}]"),
            Dims::from(columns),
        )),
    }
}

fn unfold(stream: &Stream, x: RawView, window: Window, y: RawView) -> Result<()> {
    stream.call("im2col", |call| {
        let (x, y) = (call.input("x", x)?, call.output("y", y)?);
        let unfolding = Unfolding::new(call.op(), x.name, &x.shape(), window)?;
        call.expect_shape(&y, &unfolding.columns)?;
        if y.is_empty() {
            return Ok(());
        }
        let x = if x.layout.merged_stride(0..2).is_some() { x } else { call.dense_copy(&x)? };
        let y = if y.is_dense() { y } else { call.staged(&y, false)? };

        let (element, windows) = (x.dtype.on_device().bits(), unfolding.columns[2]);
        let packs = y.is_aligned() && windows.is_multiple_of(windows_a_thread(Width::Packed, element));
        let width = if packs { Width::Packed } else { Width::Single };
        let lanes = windows_a_thread(width, element);
        let mut args = unfolding.args(&x, &y, windows / lanes);
        let threads = args.planes.div_ceil(planes_a_thread(lanes, element)) * args.threads.get();
        args.by_rows = threads < call.multiprocessors() as usize * THREADS_TO_FILL;
        let geometry = geometry(call, threads * if args.by_rows { args.down.kernel.get() } else { 1 })?;
        // SAFETY: the operands have the unfolding's shapes, and the columns are dense, and aligned if packed.
        unsafe { call.launch(UNFOLD.get(element, width), geometry, &args) }
    })
}

fn fold(stream: &Stream, x: RawView, window: Window, y: RawGradient) -> Result<()> {
    stream.call("col2im", |call| {
        let (x, y) = (call.input("x", x)?, call.gradient("y", y)?);
        let unfolding = Unfolding::new(call.op(), y.name, &y.shape(), window)?;
        call.expect_shape(&x, &unfolding.columns)?;
        if y.is_empty() {
            return Ok(());
        }
        let x = if x.is_dense() { x } else { call.dense_copy(&x)? };
        let y = if y.is_dense() { y } else { call.staged(&y, false)? };

        let (element, mut args) = (x.dtype.on_device(), unfolding.args(&y, &x, y.shape()[2] * y.shape()[3]));
        let (bytes, first) = (x.len() * x.dtype.size(), call.prefetch_bytes() / 2);
        // Wider elements keep enough bytes in flight by themselves.
        if first > 0 && x.dtype.size() == 2 {
            args.ahead =
                Ahead { first, step: bytes / y.len().div_ceil(planes_a_thread(1, element)), end: bytes };
        }
        let geometry =
            geometry(call, args.planes.div_ceil(planes_a_thread(1, element)) * args.threads.get())?;
        // SAFETY: the operands are dense, and have the unfolding's shapes.
        unsafe { call.launch(FOLD.get(element, ()), geometry, &args) }
    })
}

/// A window over a batch of images.
struct Unfolding {
    spans: [Span; 2],
    planes: usize,
    /// The shape of the columns.
    columns: [usize; 3],
}

impl Unfolding {
    fn new(op: &'static str, name: &'static str, images: &[usize], window: Window) -> Result<Self> {
        let &[batch, channels, height, width] = images else {
            return Err(Error::invalid(op, name, "shape [N, C, H, W]", Dims::from(images)));
        };
        let spans =
            Slide::of(op, window, [height, width])?.map(|slide @ Slide { padding, dilation, .. }| {
                let [size, kernel, stride, windows] =
                    [slide.size, slide.kernel, slide.stride, slide.windows].map(Divisor::new);
                Span { size, kernel, stride, windows, padding, dilation, period: slide.period() }
            });
        let ([kh, kw], [down, across]) =
            (spans.map(|span| span.kernel.get()), spans.map(|span| span.windows.get()));
        // Refuses sizes whose product is too large.
        Layout::dense(op, &[batch, channels, kh, kw, down, across])?;
        Ok(Self { spans, planes: batch * channels, columns: [batch, channels * kh * kw, down * across] })
    }

    /// `images` has evenly spaced planes.
    fn args(&self, images: &Operand, columns: &Operand, threads: usize) -> Args {
        let (strides, size) = (images.layout.strides, images.dtype.size());
        let plane_stride = strides[usize::from(images.shape()[1] > 1)];
        Args {
            images: Planes::new(images.pointer(), self.planes, plane_stride * size),
            strides: [strides[2], strides[3]],
            columns: Planes::new(columns.pointer(), self.planes, columns.len() / self.planes * size),
            planes: self.planes,
            down: self.spans[0],
            across: self.spans[1],
            threads: Divisor::new(threads),
            by_rows: false,
            accumulate: images.accumulate,
            ahead: Ahead::default(),
        }
    }
}

fn geometry(call: &Call, threads: usize) -> Result<Geometry> {
    Ok(Geometry::new(call.blocks(threads.div_ceil(THREADS as usize))?, THREADS))
}
