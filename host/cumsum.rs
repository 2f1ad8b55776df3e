//! Running sums.

use crate::{DType, Element, Input, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_kernels::cumsum::{Args, CUMSUM, PACKS, THREADS};
use warpsmith_runtime::kit::{Call, Operand, RawView, allocating};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Geometry, Global};

const OP: &str = "cumsum";
/// Lines are cut into segments until a multiprocessor has so many threads.
const THREADS_WANTED: usize = 512;
/// A shorter segment does not repay two more launches, and a longer one would add up too many roundings.
const STEPS: [usize; 2] = [8, 128];

/// The running sums of `x` along `axis`, each of which includes its own element.
///
/// Floats are summed in f32, or f64 for f64, and rounded once. `u32`, `i32` and `i64` wrap, and `u8` is refused.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// // The offsets of packed sequences, from their lengths.
/// let (lengths, mut offsets) = (stream.upload(&[3u32, 0, 2], [3])?, stream.zeros([4])?);
/// cumsum_into(&stream, &lengths, 0, offsets.view_mut().slice(0, 1..)?)?;
/// assert_eq!(stream.download(&offsets)?, [0, 3, 3, 5]);
/// # Ok::<(), Error>(())
/// ```
pub fn cumsum<'a, T: Element>(stream: &Stream, x: impl Into<View<'a, T>>, axis: usize) -> Result<Tensor<T>> {
    let x = x.into();
    allocating(stream, OP, x.shape(), |y| cumsum_into(stream, x, axis, y))
}

/// Writes [`cumsum`] into `y`, which has the shape of `x`.
pub fn cumsum_into<'a, T: Element>(
    stream: &Stream,
    x: impl Into<Input<'a, T>>,
    axis: usize,
    y: impl Into<ViewMut<'a, T>>,
) -> Result<()> {
    run(stream, x.into().raw(), axis, y.into().raw())
}

fn run(stream: &Stream, x: Option<RawView>, axis: usize, y: RawView) -> Result<()> {
    stream.call(OP, |call| {
        let y = call.output("y", y)?;
        let x = call.input_or("x", x, &y)?;
        if x.dtype == DType::U8 {
            return Err(call.invalid("x", "floats, u32, i32 or i64", x.dtype));
        }
        x.layout.expect_axis(OP, axis)?;
        call.expect_shape(&y, &x.shape())?;
        if y.is_empty() {
            return Ok(());
        }
        let x = if x.is_dense() { x } else { call.dense_copy(&x)? };
        let y = if y.is_dense() { y } else { call.staged(&y, false)? };
        launch(call, &x, &y, x.shape()[axis], x.shape()[axis + 1..].iter().product())
    })
}

/// For dense operands whose lines have this `len`, and lie `inner` side by side.
fn launch(call: &mut Call, x: &Operand, y: &Operand, len: usize, inner: usize) -> Result<()> {
    let (pack, lines) = (x.dtype.lanes(), x.len() / len);
    let lanes =
        if inner > 1 { 1 } else { len.div_ceil(pack * PACKS).next_power_of_two().min(WARP_SIZE as usize) };
    let all_steps = len.div_ceil(lanes * pack * PACKS);
    let wanted = (THREADS_WANTED * call.multiprocessors() as usize).div_ceil(lines * lanes);
    let steps = all_steps.div_ceil(wanted).clamp(STEPS[0], STEPS[1]).min(all_steps);
    let (segments, is_integer) =
        (all_steps.div_ceil(steps), matches!(x.dtype, DType::U32 | DType::I32 | DType::I64));
    let kernel = CUMSUM.get(if is_integer { x.dtype.on_device().bits() } else { x.dtype.on_device() }, ());
    let geometry =
        Geometry::new(call.blocks((lines * segments * lanes).div_ceil(THREADS as usize))?, THREADS);
    let mut args = Args {
        x: x.pointer(),
        y: Global::NULL,
        totals: Global::NULL,
        len,
        inner: Divisor::new(inner),
        segments: Divisor::new(segments),
        steps,
        teams: lines * segments,
        lanes_log2: lanes.ilog2(),
        packed: inner == 1 && len.is_multiple_of(pack) && x.is_aligned() && y.is_aligned(),
    };
    if segments > 1 {
        let totals = call.scratch(if is_integer { x.dtype } else { x.dtype.real() }, &[args.teams])?;
        args.totals = totals.pointer();
        // SAFETY: each team reads its own segment, and writes its own total.
        unsafe { call.launch(kernel, geometry, &args)? };
        launch(call, &totals, &totals, segments, inner)?;
    }
    // SAFETY: each element goes to one thread, which reads it before it writes it.
    unsafe { call.launch(kernel, geometry, &Args { y: y.pointer(), ..args }) }
}
