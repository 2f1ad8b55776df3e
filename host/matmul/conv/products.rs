//! A convolution on the skeleton: the launches of the tile that the model of products picks.

use super::layouts::{grouped, is_scattered, padded, rows_to_read, rows_to_write, write_padded};
use super::pass::{Ending, Pass, Windows, imagined};
use super::source::{Source, TILE, sector};
use crate::matmul::candidates::TileSet;
use crate::matmul::choice::{Kernels, Task, Tile};
use crate::matmul::cost::padding_pays;
use crate::matmul::factor::{Alignment, Factor};
use crate::matmul::launch::{choose, describe, in_splits};
use crate::matmul::problem::{Problem, as_matrices};
use crate::matmul::tiles::Launch;
use crate::{DType, Result};
use warpsmith_blocks::gemm::conv as device;
use warpsmith_blocks::gemm::conv::hopper::{Im2col, Taps};
use warpsmith_blocks::gemm::{Tiled, hopper};
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::tile::depth;
use warpsmith_kernels::matmul::conv::{
    DIRECT, DOUBLE, DOUBLE_GRADIENT, GRADIENT, HOPPER_GRADIENT, PORTABLE, RESIDUAL, STAGED,
};
use warpsmith_kernels::matmul::linear::ADDEND;
use warpsmith_runtime::kit::{Call, Layout, Operand};

fn conv_family(problem: &Problem) -> &'static Family<device::hopper::Args, hopper::Shape> {
    match (problem.is_direct(), problem.inputs[ADDEND].is_some()) {
        (true, false) => &DIRECT,
        (true, true) => &RESIDUAL,
        (false, _) => &STAGED,
    }
}

impl Source {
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
