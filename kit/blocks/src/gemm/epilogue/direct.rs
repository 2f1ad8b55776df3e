//! An epilogue's short way, on Hopper: the sums are finished in their registers, and leave by TMA as 16-bit numbers.
//!
//! | input | arrives |
//! |---|---|
//! | `Columns`, `PerRow` | in registers, during the product's last step |
//! | the first `Rows` | by `cp.async` while the product runs, each patch in the slot through which its result will leave |
//! | further `Rows` | when the formula asks for them |

use super::matrix::Run;
use super::{Args, Epilogue, INPUTS, Lane, Matrix};
use crate::element::Float;
use crate::formula::Kind;
use crate::tile::warpgroup::SLAB_ROWS;
use crate::tile::{MOST_PATCHES, PATCH_COLUMNS, PATCH_ROWS, Patch, TmaStaging, ragged, with_nth};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::{async_copy, thread, warp};

/// Where a warp's patches of one tile lie in the result.
#[derive(Clone, Copy)]
pub struct Patches {
    /// The batch indices.
    pub result: [u32; 2],
    /// The first patch's first row and column.
    pub top: u32,
    pub left: u32,
    /// Patches side by side, and rows of those, each a slab further down.
    pub across: u32,
    pub down: u32,
}

impl Patches {
    pub fn corner(self, patch: u32) -> [u32; 2] {
        [self.top + patch / self.across * SLAB_ROWS, self.left + patch % self.across * PATCH_COLUMNS]
    }

    /// The same, in a tensor map's axes.
    pub fn place(self, patch: u32) -> [u32; 4] {
        let [row, column] = self.corner(patch);
        [column, row, self.result[1], self.result[0]]
    }

    /// Stores the `values` of a `patch` through the result's `map`. With `CUTS` that is a [`ragged`] one of one matrix.
    pub fn store<T: Float<Real = f32>, const CUTS: bool>(
        self,
        args: &Args,
        (patch, values): (u32, Patch<f32>),
        map: &TensorMap,
        outgoing: &mut TmaStaging,
    ) {
        let [row, left] = self.corner(patch);
        let [y, z, w] =
            ragged::Steps::ONE_MATRIX.place([0, 0, row], args.size[0] as i32 - row as i32, PATCH_ROWS);
        outgoing.store::<T>(values, map, if CUTS { [left, y, z, w] } else { self.place(patch) });
    }

    /// This lane's two rows of the matrix whose corner is at `row` and `column`.
    fn run(self, args: &Args, [row, column]: [u32; 2]) -> Run {
        let (row, [rows, columns]) = (row + warp::lane_id_x() / 4, args.size.each(|size| size as u32));
        let count = if column < columns { rows.saturating_sub(row).div_ceil(8) } else { 0 };
        Run {
            first: [self.result[0], self.result[1], row, column].each(|index| index as usize),
            step: 8,
            count,
        }
    }
}

/// Of each input that is a vector, a lane's pairs. `Columns` has one for each patch across, of which lane `i` has the
/// columns `2 i` and `2 i + 1`. `PerRow` has one for each patch down: the lane's own two rows.
#[derive(Clone, Copy)]
pub struct Vectors([[[f32; 2]; MOST_PATCHES]; INPUTS]);

impl Vectors {
    pub fn load<T: Float<Real = f32>>(args: &Args, kinds: &[Kind], patches: Patches) -> Self {
        Self(from_fn(|index| match (kinds.get(index), &args.inputs[index]) {
            (Some(Kind::Columns), input) if input.is_present() => {
                let column = patches.left + 2 * warp::lane_id_x();
                let count = (args.size[1] as u32).saturating_sub(column).div_ceil(PATCH_COLUMNS);
                let run =
                    Run { first: [0, 0, 0, column as usize], step: 1, count: count.min(patches.across) };
                Matrix { strides: [0, 0, PATCH_COLUMNS as usize, 1], ..*input }.get::<T, 2, _>(run)
            }
            (Some(Kind::PerRow), input) => from_fn(|slab| match (slab as u32) < patches.down {
                true => {
                    let run = patches.run(args, [patches.top + slab as u32 * SLAB_ROWS, 0]);
                    input.load::<f32, 1, 2>(run).each(|[value]| value)
                }
                false => [0.0; 2],
            }),
            _ => [[-0.0; 2]; _],
        }))
    }

    /// Of each input of `kind`, its value at `N` of a lane's sums from the `first` on, in the patch that is the `nth`
    /// of so many across, or down.
    fn spread<const N: usize>(
        &self,
        values: &mut [[f32; N]; INPUTS],
        (kinds, kind): (&[Kind], Kind),
        [nth, patches]: [u32; 2],
        first: usize,
    ) {
        for index in (0..kinds.len()).filter(|&index| kinds[index] == kind) {
            let mut pair = self.0[index][0];
            with_nth(&self.0[index][..patches as usize], nth, |nth| pair = *nth);
            for (matrix, values) in (first as u32 / 4..).zip(values[index].as_chunks_mut::<4>().0) {
                *values = match kind {
                    Kind::PerRow => [pair[0], pair[0], pair[1], pair[1]],
                    _ => {
                        let pair = warp::shuffle(pair, 4 * matrix + warp::lane_id_x() % 4);
                        [pair[0], pair[1], pair[0], pair[1]]
                    }
                };
            }
        }
    }
}

/// The input that waits in the slots, if there is one.
pub const fn slotted(kinds: &[Kind]) -> Option<usize> {
    let mut index = 0;
    while index < kinds.len() && !matches!(kinds[index], Kind::Rows) {
        index += 1;
    }
    if index < kinds.len() { Some(index) } else { None }
}

/// Starts loading the patches of `input` from the `first` on, as many as there are slots for.
pub fn fetch<T: Float>(args: &Args, input: &Matrix, patches: Patches, first: u32, outgoing: &mut TmaStaging) {
    let [outer, inner] = patches.result.each(|index| index as usize);
    let matrix = input.start.cast::<T>().offset(outer * input.strides[0] + inner * input.strides[1]);
    let (size, count) = (args.size.each(|size| size as u32), patches.across * patches.down);
    outgoing.fill(matrix, input.strides[2], size, count, |slot| patches.corner(first + slot));
}

/// A warp's sums of one tile, and their ways out.
pub struct Finishing<'a> {
    pub args: &'a Args,
    pub patches: Patches,
    pub sums: &'a [Patch<f32>],
    pub vectors: &'a Vectors,
    /// The maps of the result, and of what is saved.
    pub maps: [&'a TensorMap; 2],
    /// Whether the kernel obeys [`Args::is_scattered`].
    pub may_scatter: bool,
}

impl Finishing<'_> {
    pub fn finish<T: Float<Real = f32>, E: Epilogue>(&self, outgoing: &mut TmaStaging) {
        if let Some(input) = const { slotted(E::INPUTS) } {
            self.by_halves::<T, E>(input, outgoing);
        } else if E::only_scales(self.args) && !self.is_scattered() {
            let scale = self.args.scalars[0] as f32;
            for (patch, sums) in (0..).zip(self.sums) {
                outgoing.store::<T>(sums.each(|sum| scale * sum), self.maps[0], self.patches.place(patch));
            }
        } else {
            self.by_patches::<T, E>(outgoing);
        }
    }

    /// If so, the patches leave in a loop: unrolled, their divisions would spill.
    fn is_scattered(&self) -> bool {
        self.may_scatter && self.args.is_scattered
    }

    fn store<T: Float<Real = f32>>(&self, values: Patch<f32>, at: [u32; 4], outgoing: &mut TmaStaging) {
        let pixels = self.is_scattered().then(|| {
            let (row, x) = self.args.image[1].div_rem(at[1]);
            let (image, y) = self.args.image[0].div_rem(row);
            [at[0], x, y, image]
        });
        outgoing.store_or_scatter::<T>(values, self.maps[0], at, pixels);
    }

    fn by_patches<T: Float<Real = f32>, E: Epilogue>(&self, outgoing: &mut TmaStaging) {
        let Patches { across, down, .. } = self.patches;
        // Inside the loop, it would take instructions to initialise.
        let mut values = [0.0; 32];
        // Unrolled, a long formula would take long to compile.
        for column in 0..thread::opaque(across) {
            let mut inputs = [[0.0; _]; _];
            self.vectors.spread(&mut inputs, (E::INPUTS, Kind::Columns), [column, across], 0);
            for row in 0..if down == 1 { 1 } else { thread::opaque(down) } {
                self.vectors.spread(&mut inputs, (E::INPUTS, Kind::PerRow), [row, down], 0);
                let (patch, at) = (row * across + column, self.patches.place(row * across + column));
                let save = |values: &Patch<f32>| outgoing.store::<T>(*values, self.maps[1], at);
                values = self.apply::<T, E, _>(Part { patch, first: 0, inputs, stale: values }, save);
                self.store::<T>(values, at, outgoing);
            }
        }
    }

    /// With a patch of an `input` beside them, the steps of a whole patch would not fit in the registers.
    fn by_halves<T: Float<Real = f32>, E: Epilogue>(&self, input: usize, outgoing: &mut TmaStaging) {
        let (Patches { across, down, .. }, slots) = (self.patches, outgoing.slots());
        let mut values = [0.0; 16];
        async_copy::wait::<0>();
        warp::sync_warp();
        for patch in 0..thread::opaque(across * down) {
            if across * down > slots && patch == slots {
                fetch::<T>(self.args, &self.args.inputs[input], self.patches, slots, outgoing);
                async_copy::wait::<0>();
                warp::sync_warp();
            }
            let finish_half = |first: usize, slotted| {
                let mut inputs = [[0.0; _]; _];
                self.vectors.spread(&mut inputs, (E::INPUTS, Kind::Columns), [patch % across, across], first);
                self.vectors.spread(&mut inputs, (E::INPUTS, Kind::PerRow), [patch / across, down], first);
                let run = |matrix: usize| {
                    let [row, left] = self.patches.corner(patch);
                    // Otherwise each matrix keeps its offset in a register, from one tile to the next.
                    let column = thread::opaque(left + warp::lane_id_x() % 4 * 2);
                    self.patches.run(self.args, [row, column + 2 * (first + 4 * matrix) as u32])
                };
                let inputs = from_fn(|index| match E::INPUTS.get(index) {
                    _ if index == input => slotted,
                    Some(Kind::Rows) => {
                        let matrices: [_; 4] = from_fn(|i| self.args.inputs[index].load::<T, 2, 2>(run(i)));
                        from_fn(|i| matrices[i / 4][i / 2 % 2][i % 2])
                    }
                    _ => inputs[index],
                });
                let save = |values: &[f32; 16]| {
                    for (i, &[a, b, c, d]) in values.as_chunks().0.iter().enumerate() {
                        self.args.saved.store::<T, 2, 2>(&[[a, b], [c, d]], run(i));
                    }
                };
                values = self.apply::<T, E, _>(Part { patch, first, inputs, stale: values }, save);
                values
            };
            outgoing.map_and_store::<T>(finish_half, self.maps[0], self.patches.place(patch));
        }
    }

    fn apply<T: Float<Real = f32>, E: Epilogue, const N: usize>(
        &self,
        part: Part<N>,
        save: impl FnMut(&[f32; N]),
    ) -> [f32; N] {
        E::apply::<T, N>(self.args, &mut InRegisters { tile: self, part, save })
    }
}

/// `N` of a lane's places in a `patch`, from the `first` on.
struct Part<const N: usize> {
    patch: u32,
    first: usize,
    inputs: [[f32; N]; INPUTS],
    /// Any values that are in registers already. The sums take their place.
    stale: [f32; N],
}

struct InRegisters<'a, Save, const N: usize> {
    tile: &'a Finishing<'a>,
    part: Part<N>,
    save: Save,
}

impl<Save: FnMut(&[f32; N]), const N: usize> Lane<f32, N> for InRegisters<'_, Save, N> {
    fn rounds_to_16_bits(&self) -> bool {
        true
    }

    fn input(&self, index: usize) -> [f32; N] {
        self.part.inputs[index]
    }

    fn sums(&mut self, first_step: impl Fn(usize, f32) -> f32) -> [f32; N] {
        let Part { patch, first, stale: mut values, .. } = self.part;
        with_nth(self.tile.sums, patch, |sums| values = from_fn(|i| first_step(i, sums[first + i])));
        values
    }

    fn save(&mut self, values: &[f32; N]) {
        if self.tile.args.saved.is_present() {
            (self.save)(values);
        }
    }
}
