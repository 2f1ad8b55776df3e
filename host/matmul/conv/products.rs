//! A convolution on the skeleton: its loaders, and the launches of the tile that the model of products picks.

use super::layouts::{
    grouped, groups_in_packs, is_scattered, is_worth_padding, padded, rows_to_read, rows_to_write, sector,
    write_padded,
};
use super::pass::{Ending, Pass, Windows, imagined};
use crate::matmul::candidates::TileSet;
use crate::matmul::choice::{Kernels, Task, Tile};
use crate::matmul::cost::padding_pays;
use crate::matmul::factor::{Alignment, Factor};
use crate::matmul::launch::{choose, describe, in_splits};
use crate::matmul::problem::{Problem, as_matrices};
use crate::matmul::tiles::Launch;
use crate::{DType, Result};
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::gemm::conv::hopper::{Im2col, Taps};
use warpsmith_blocks::gemm::conv::{self as device, Axis, portable};
use warpsmith_blocks::gemm::{Tiled, hopper};
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::tile::{depth, specialized};
use warpsmith_kernels::matmul::conv::{
    DIRECT, DOUBLE, DOUBLE_GRADIENT, GRADIENT, HOPPER_GRADIENT, PORTABLE, RESIDUAL, STAGED,
};
use warpsmith_kernels::matmul::linear::ADDEND;
use warpsmith_runtime::kit::{Call, Layout, Operand};
use warpsmith_simt::tma::{self, TensorLayout, TensorMap};

/// The rows and columns of a usual tile. Each tile loads its own lines of both factors.
const TILE: [usize; 2] = [128, 256];

fn conv_family(problem: &Problem) -> &'static Family<device::hopper::Args, hopper::Shape> {
    match (problem.is_direct(), problem.inputs[ADDEND].is_some()) {
        (true, false) => &DIRECT,
        (true, true) => &RESIDUAL,
        (false, _) => &STAGED,
    }
}

/// Windows as the loaders of one kind of kernel take them.
struct Source {
    images: Operand,
    windows: device::Windows,
    /// On Hopper, what TMA knows of them.
    mapped: Option<tma::Windows>,
    /// The taps across that have become one, and the channels of each there.
    folded: Option<[usize; 2]>,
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
    fn new(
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
        let lines = f64::from(count) * (tiles * taps) as f64 * f64::from(down.taps.divisor);
        let pads = may_map && for_tma(&axes).is_some() && is_worth_padding(call, &images, &in_sectors, lines);

        // A few channels would leave most of a step empty. But the pixels of a row of taps lie together, and can be one.
        let steps = |pitch: usize| (taps * pitch).div_ceil(depth);
        let tight = channels.next_multiple_of(lanes >> across.stride.trailing_zeros().min(lanes.ilog2()));
        let is_ragged = !(taps * tight).is_multiple_of(sector(&images));
        let pitch =
            if pads && is_ragged && steps(in_sectors[3]) == steps(tight) { in_sectors[3] } else { tight };
        let one_tap =
            Axis { size: across.windows.divisor, taps: ShortDivisor::of(1), first: 0, stride: 1, ..across };
        let unfolded = taps * channels.div_ceil(depth);
        let folds = may_map
            && groups == 1
            && across.spacing == 1
            && !across.is_reversed
            && (2 * steps(pitch) <= unfolded || pads && pitch == in_sectors[3] && steps(pitch) < unfolded)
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
    fn row(&self) -> [usize; 3] {
        let (device::Windows { axes: [down, across], pieces, .. }, dtype) = (self.windows, self.images.dtype);
        let piece = if self.mapped.is_some() { depth(dtype.on_device()) as usize } else { dtype.lanes() };
        [down.taps.divisor as usize, across.taps.divisor as usize, pieces.divisor as usize * piece]
    }

    /// A `weight`, or if that pays a copy in which TMA finds no line ragged. Transposed, a tile has a line for each of its `K`.
    fn whole_lines(&self, call: &mut Call, weight: &Operand, is_transposed: bool) -> Result<Operand> {
        let (shape, depth) = (weight.shape(), depth(weight.dtype.on_device()) as usize);
        let mut whole = shape;
        whole[0] = shape[0].next_multiple_of(if is_transposed { depth } else { 1 });
        whole[3] = shape[3].next_multiple_of(sector(weight));
        let of_a_tap =
            (whole[0] - shape[0]) * shape[3].div_ceil(depth) + shape[0] * usize::from(whole[3] > shape[3]);
        let lines = (shape[1] * shape[2] * of_a_tap) as f64 * f64::from(self.windows.count) / TILE[0] as f64;
        if is_worth_padding(call, weight, &whole, lines) { padded(call, weight, &whole) } else { Ok(*weight) }
    }

    /// The map, for loads of so many `windows`.
    fn maps(&self, call: &Call, windows: u32) -> Result<[TensorMap; 2]> {
        Ok([call.tensor_map(&TensorLayout { windows: self.mapped, ..self.images.tensor_layout(windows) })?;
            2])
    }

    fn portable(&self) -> portable::Im2col {
        portable::Im2col { images: self.images.images(), windows: self.windows }
    }

    /// Has `multiply` launch the best tile for `problem`, once or for the bare sums of some splits.
    fn run(
        &self,
        call: &mut Call,
        problem: &Problem,
        kernels: Kernels,
        multiply: impl Fn(&mut Call, Launch) -> Result<()>,
    ) -> Result<()> {
        let (suits_hopper, alignment) = (self.mapped.is_some(), [Alignment::Sector; 2]);
        let task = Task {
            kernels,
            suits_hopper,
            alignment,
            transposed: [false; 2],
            ..describe(call, problem, true)
        };
        let choice = choose(task)?;
        call.blocks(choice.tiling.count())?;
        let problem = &match problem.pixels {
            Some(pixels)
                if choice.tiling.splits() > 1
                    || !matches!(choice.tile, Tile::Hopper(..))
                    || !problem.is_direct() =>
            {
                Problem { out: rows_to_write(call, &pixels, 1)?, pixels: None, ..*problem }
            }
            _ => *problem,
        };
        let multiply = |call: &mut Call, problem: &Problem| {
            multiply(call, Launch { problem, task: &task, choice: &choice })
        };
        match choice.tiling.splits() {
            1 => multiply(call, problem),
            splits => in_splits(call, problem, splits, multiply),
        }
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

/// With so many `outputs` in each group, the weight is transposed: the images have those, with their padding.
pub fn convolve(
    call: &mut Call,
    pass: &Pass,
    windows: Windows,
    (weight, outputs): (&Operand, Option<usize>),
    ending: Ending,
) -> Result<()> {
    let (groups, dtype, is_transposed) = (pass.groups, weight.dtype, outputs.is_some());
    // The gradient of a strided convolution goes to pixels that are a stride apart.
    let pixels = (groups == 1 && ending.residual.is_none() && is_scattered(&ending.out))
        .then(|| as_matrices(ending.out));
    let as_if_dense = ending
        .out
        .with(Layout { offset: ending.out.layout.offset, ..Layout::dense(call.op(), &ending.out.shape())? });
    let ending = Ending { out: if pixels.is_some() { as_if_dense } else { ending.out }, ..ending }
        .in_rows(call, groups)?;
    let may_map = (dtype.size() == 2 || dtype == DType::F32 && pass.tf32)
        && [weight, &ending.out].into_iter().all(Operand::fits_tensor_map);
    let source = Source::new(
        call,
        windows,
        [groups, outputs.unwrap_or(weight.shape()[3]), ending.out.shape()[3].div_ceil(TILE[1])],
        may_map,
    )?;
    let ([down, across, channels], n) = (source.row(), ending.out.shape()[3]);
    let k = down * across * channels;

    let b = if source.mapped.is_some() {
        let weight = match source.folded {
            Some([taps, pitch]) => {
                let copy = padded(call, weight, &[n, down, taps, pitch])?;
                copy.with(copy.layout.reshape(&[n, down, 1, taps * pitch])?)
            }
            None => *weight,
        };
        let weight = if groups == 1 { source.whole_lines(call, &weight, is_transposed)? } else { weight };
        let matrices = as_matrices(weight.with(weight.layout.permute(if is_transposed {
            &[1, 2, 3, 0]
        } else {
            &[1, 2, 0, 3]
        })?));
        factor(call, &matrices, is_transposed && dtype.size() == 2)?
    } else {
        let (weight, order) =
            (grouped(weight, 0, groups), if is_transposed { [0, 4, 2, 3, 1] } else { [0, 1, 2, 3, 4] });
        let (weight, shape) =
            (weight.with(weight.layout.permute(&order)?), [groups, n, down, across, channels]);
        let rows = if *weight.shape() == shape && weight.is_dense() {
            weight
        } else {
            padded(call, &weight, &shape)?
        };
        factor(call, &as_matrices(rows.with(rows.layout.reshape(&[1, groups, n, k])?)), false)?
    };

    let problem = ending.of(
        imagined(weight, [1, groups, source.windows.count as usize, k]),
        imagined(weight, [1, groups, n, k]),
    );
    let problem = Problem { pixels, ..problem };
    let [tiles, bare] =
        [conv_family(&problem), &STAGED].map(|family| TileSet::of(family.variants(), PORTABLE.variants()));
    source.run(call, &problem, Kernels::Conv { tiles, bare }, |call, launch| {
        let (Launch { problem, task, choice }, schedule) = (launch, Tiled::new(&launch.choice.tiling));
        match choice.tile {
            Tile::Hopper(shape, cluster) => {
                let a = |call: &Call, _| Ok((Im2col(source.windows), source.maps(call, shape.rows)?));
                let b = |call: &Call, streams| {
                    let lines = shape.columns / cluster;
                    let (matrices, maps) = if groups > 1 {
                        b.cut_for_hopper(call, lines, streams)
                    } else {
                        b.for_hopper(call, lines, streams)
                    }?;
                    let group =
                        if is_transposed { [0, source.windows.pieces.divisor] } else { [n as u32, 0] };
                    Ok((Taps { matrices, windows: source.windows, group }, maps))
                };
                let family = conv_family(problem);
                launch.on_hopper(call, family.get(task.element, shape), (a, b, schedule), shape)
            }
            Tile::Portable(shape) => {
                let family = if dtype == DType::F64 { &DOUBLE } else { &PORTABLE };
                launch.portably(
                    call,
                    family.get(task.element, shape),
                    (source.portable(), b.for_portable(), schedule),
                    shape,
                )
            }
            tile => unreachable!("a convolution has no {tile:?}"),
        }
    })
}

fn factor(call: &mut Call, matrices: &Operand, transposed: bool) -> Result<Factor> {
    Factor::in_place(matrices, transposed, false)
        .map_or_else(|| Factor::copy_of(call, matrices, transposed), Ok)
}

pub fn weight_gradient(
    call: &mut Call,
    pass: &Pass,
    dy: &Operand,
    windows: Windows,
    dweight: &Operand,
) -> Result<()> {
    let (groups, dtype, rows) = (pass.groups, dy.dtype, rows_to_read(call, dy, pass.groups)?);
    let (dy, shape) = (rows.with(rows.layout.t()), dweight.shape());
    let source = Source::new(
        call,
        windows,
        [groups, shape[3], (shape[0] / groups).div_ceil(TILE[0])],
        dtype.size() == 2 && dy.fits_tensor_map(),
    )?;
    let [down, across, channels] = source.row();
    let [m, n, k] = [shape[0] / groups, down * across * channels, source.windows.count as usize];
    let whole = m.next_multiple_of(depth(dtype.on_device()) as usize);
    let (lines, bytes) = (k as f64 * n.div_ceil(TILE[1]) as f64, k * (m + whole) * dtype.size());
    let is_ragged = source.mapped.is_some() && !m.is_multiple_of(sector(&dy));
    let pads = is_ragged && padding_pays(lines, 1, bytes, call.multiprocessors());
    let a = if pads { Factor::copy_of(call, &dy, true)? } else { factor(call, &dy, true)? };

    let multiply = |call: &mut Call, out: Operand| {
        let out = as_matrices(out.with(out.layout.reshape(&[1, groups, m, n])?));
        source.run(
            call,
            &Ending::bare(out).of(dy, imagined(&dy, [1, groups, n, k])),
            Kernels::ConvGradient(TileSet::of(HOPPER_GRADIENT.variants(), GRADIENT.variants())),
            |call, launch| {
                let (element, schedule) = (launch.task.element, Tiled::new(&launch.choice.tiling));
                match launch.choice.tile {
                    Tile::Hopper(shape, _) => {
                        // Each tile across reads it again.
                        let a = |call: &Call, _| a.for_hopper(call, shape.rows, false);
                        let b =
                            |call: &Call, _| Ok((Im2col(source.windows), source.maps(call, depth(element))?));
                        launch.on_hopper(call, HOPPER_GRADIENT.get(element, shape), (a, b, schedule), shape)
                    }
                    Tile::Portable(shape) => {
                        let family = if dtype == DType::F64 { &DOUBLE_GRADIENT } else { &GRADIENT };
                        launch.portably(
                            call,
                            family.get(element, shape),
                            (a.for_portable(), source.portable(), schedule),
                            shape,
                        )
                    }
                    tile => unreachable!("a convolution has no {tile:?}"),
                }
            },
        )
    };
    let strides = source.folded.map_or([across * channels, channels], |[_, pitch]| [channels, pitch]);
    write_padded(call, dweight, &[n, strides[0], strides[1], 1], multiply)
}
