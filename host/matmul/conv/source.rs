//! A convolution's windows as a factor of its product, and the copies that make them quicker to load.

use super::layouts::{groups_in_packs, padded};
use super::pass::Windows;
use crate::Result;
use crate::matmul::cost::padding_pays;
use crate::matmul::problem::as_matrices;
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::gemm::conv::{self as device, Axis, portable};
use warpsmith_blocks::tile::{depth, specialized};
use warpsmith_runtime::kit::{Call, Layout, Operand};
use warpsmith_simt::async_copy::SECTOR_BYTES;
use warpsmith_simt::tma::{self, TensorLayout, TensorMap};

/// The rows and columns of a usual tile. Each tile loads its own lines of both factors.
pub const TILE: [usize; 2] = [128, 256];

/// Windows as the loaders of one kind of kernel take them.
pub struct Source {
    images: Operand,
    pub windows: device::Windows,
    /// On Hopper, what TMA knows of them.
    pub mapped: Option<tma::Windows>,
    /// The taps across that have become one, and the channels of each there.
    pub folded: Option<[usize; 2]>,
}

/// The axes as TMA takes them, if it can.
fn for_tma(axes: &[Axis; 2]) -> Option<tma::Windows> {
    let corners = |axis: &Axis| {
        let stride = if axis.windows.divisor > 1 { axis.stride } else { 1 };
        let last =
            i64::from(axis.first) + i64::from((axis.windows.divisor - 1) * stride) - i64::from(axis.size - 1);
        let fits =
            stride <= tma::Windows::MOST_STRIDE && (axis.taps.divisor - 1) * axis.spacing <= u8::MAX.into();
        Some((i8::try_from(axis.first).ok().filter(|_| fits)?, i8::try_from(last).ok()?, stride))
    };
    let (across, down) = (corners(&axes[1])?, corners(&axes[0])?);
    Some(tma::Windows { first: [across.0, down.0], last: [across.1, down.1], strides: [across.2, down.2] })
}

impl Source {
    /// For groups of so many `channels`, to which the images may have been padded. So many `tiles` load each window.
    /// `may_map` if the type has Hopper's kernels.
    pub fn new(
        call: &mut Call,
        Windows { images, mut axes }: Windows,
        [groups, channels, tiles]: [usize; 3],
        may_map: bool,
    ) -> Result<Self> {
        let (depth, lanes, [down, across]) =
            (depth(images.dtype.on_device()) as usize, images.dtype.lanes(), axes);
        let may_map = may_map
            && call.capabilities().admit(specialized::BOUNDS, specialized::SHARED_BYTES)
            && (groups == 1 || channels.is_multiple_of(depth))
            && images.fits_tensor_map();
        let (taps, count) = (
            across.taps.divisor as usize,
            images.shape()[0] as u32 * down.windows.divisor * across.windows.divisor,
        );
        let mut in_sectors = images.shape();
        in_sectors[3] = in_sectors[3].next_multiple_of(sector(&images));
        let pays = |lines_across: usize| {
            let lines = f64::from(count) * (tiles * lines_across) as f64 * f64::from(down.taps.divisor);
            is_worth_padding(call, &images, &in_sectors, lines)
        };
        let pads = may_map && for_tma(&axes).is_some() && pays(taps);

        // A few channels would leave most of a step empty. But the pixels of a row of taps lie together, and can be one.
        let (steps, unfolded) =
            (|pitch: usize| (taps * pitch).div_ceil(depth), taps * channels.div_ceil(depth));
        let tight = channels.next_multiple_of(lanes >> across.stride.trailing_zeros().min(lanes.ilog2()));
        let halves_the_steps = 2 * steps(tight) <= unfolded;
        let widens = !(taps * tight).is_multiple_of(sector(&images))
            && steps(in_sectors[3]) == steps(tight)
            && if halves_the_steps { pays(1) } else { pads };
        let pitch = if widens { in_sectors[3] } else { tight };
        let one_tap =
            Axis { size: across.windows.divisor, taps: ShortDivisor::of(1), first: 0, stride: 1, ..across };
        let folds = may_map
            && groups == 1
            && across.spacing == 1
            && !across.is_reversed
            && (halves_the_steps || widens && steps(pitch) < unfolded)
            && for_tma(&[down, one_tap]).is_some();
        if folds {
            axes[1] = one_tap;
        }
        let images = match (folds, pads) {
            (true, _) => overlapping(call, &images, across, pitch)?,
            (false, true) => padded(call, &images, &in_sectors)?,
            (false, false) => groups_in_packs(call, &images, groups)?,
        };
        let (mapped, channels) = (for_tma(&axes).filter(|_| may_map), images.shape()[3] / groups);
        let windows = device::Windows {
            axes,
            count,
            channels: channels as u32,
            pieces: ShortDivisor::of(channels.div_ceil(if mapped.is_some() { depth } else { lanes })),
        };
        Ok(Self { images, windows, mapped, folded: folds.then_some([taps, pitch]) })
    }

    /// The taps down and across, and the channels of each with their padding.
    pub fn row(&self) -> [usize; 3] {
        let (device::Windows { axes: [down, across], pieces, .. }, dtype) = (self.windows, self.images.dtype);
        let piece = if self.mapped.is_some() { depth(dtype.on_device()) as usize } else { dtype.lanes() };
        [down.taps.divisor as usize, across.taps.divisor as usize, pieces.divisor as usize * piece]
    }

    /// A `weight`, or if that pays a copy in which TMA finds no line ragged. Transposed, a tile has a line for each of its `K`.
    pub fn whole_lines(&self, call: &mut Call, weight: &Operand, is_transposed: bool) -> Result<Operand> {
        let (shape, depth) = (weight.shape(), depth(weight.dtype.on_device()) as usize);
        let mut whole = shape;
        let of_a_tap = if is_transposed {
            [0, 3].into_iter().for_each(|axis| whole[axis] = shape[axis].next_multiple_of(depth));
            (whole[0] - shape[0]) * whole[3] / depth
        } else {
            whole[3] = shape[3].next_multiple_of(sector(weight));
            shape[0]
        };
        let lines = (shape[1] * shape[2] * of_a_tap) as f64 * f64::from(self.windows.count) / TILE[0] as f64;
        if is_worth_padding(call, weight, &whole, lines) { padded(call, weight, &whole) } else { Ok(*weight) }
    }

    /// The map, for loads of so many `windows`.
    pub fn maps(&self, call: &Call, windows: u32) -> Result<[TensorMap; 2]> {
        Ok([call.tensor_map(&TensorLayout { windows: self.mapped, ..self.images.tensor_layout(windows) })?;
            2])
    }

    pub fn portable(&self) -> portable::Im2col {
        portable::Im2col { images: self.images.images(), windows: self.windows }
    }
}

/// A copy of `images` with their padding `across`, and so many `channels`. Each of its pixels is a whole row of taps.
fn overlapping(call: &mut Call, images: &Operand, across: Axis, channels: usize) -> Result<Operand> {
    let [windows, stride, taps] =
        [across.windows.divisor, across.stride, across.taps.divisor].map(|number| number as usize);
    let (shape, padding) = (images.shape(), across.first.unsigned_abs() as usize);
    let width = (shape[2] + 2 * padding).next_multiple_of(images.dtype.lanes());
    let copy = call.scratch(images.dtype, &[shape[0], shape[1], width, channels])?;
    call.fill(0u8, &copy)?;
    call.copy(images, &copy.with(copy.layout.slice(2, padding..padding + shape[2])?.slice(3, ..shape[3])?))?;
    let (shape, strides) = ([shape[0], shape[1], windows, taps * channels].into(), copy.layout.strides);
    Ok(as_matrices(copy.with(Layout {
        shape,
        strides: [strides[0], strides[1], stride * channels, 1].into(),
        offset: 0,
    })))
}

/// The elements of `operand` in a sector.
pub fn sector(operand: &Operand) -> usize {
    SECTOR_BYTES as usize / operand.dtype.size()
}

/// Whether to pad `input` to this `shape`, which spares TMA so many ragged `lines`.
fn is_worth_padding(call: &Call, input: &Operand, shape: &[usize], lines: f64) -> bool {
    let bytes = (input.len() + 2 * shape.iter().product::<usize>()) * input.dtype.size();
    *shape != *input.shape() && padding_pays(lines, 2, bytes, call.multiprocessors())
}
