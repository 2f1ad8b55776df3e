//! What a planned kernel may do to its scores before the softmax: a soft cap, and a bias.

use super::Half;
use core::f32::consts::LOG2_E;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::gemm::epilogue::Matrix;
use warpsmith_blocks::real::Real;
use warpsmith_blocks::tile::strip;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float::{fma_f32, log2_f32, max_f32};

/// How products of queries and keys become exponents of 2.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scoring {
    /// By batch, head, query and key.
    pub bias: Matrix,
    /// What gives the argument of the cap's tanh or, with no cap, the exponent.
    pub factor: f32,
    /// The cap as an exponent, or 0.
    pub cap: f32,
    /// If not, there is neither, and the softmax scales the scores as it subtracts their maximum.
    pub is_applied: bool,
}

/// A lane's first element in each of its two rows of a strip of scores.
pub(super) struct Corner {
    pub batch: u32,
    pub heads: [u32; 2],
    pub queries: [i32; 2],
    pub keys: [i32; 2],
    /// Otherwise the columns are queries.
    pub columns_are_keys: bool,
}

impl Scoring {
    /// Scales and caps `scores`. `with_slope`, their weights come out times the cap's slope, as the scores' gradients
    /// need them.
    pub(super) fn cap<const N: usize, const W: usize>(&self, scores: &mut [[f32; W]; N], with_slope: bool) {
        strip::update(scores, |score, _, _| score * self.factor);
        if self.cap != 0.0 {
            strip::update(scores, |score, _, _| {
                let tanh = Real::tanh(score);
                let slope = log2_f32(fma_f32(-tanh, tanh, 1.0));
                if with_slope { fma_f32(tanh, self.cap, slope) } else { tanh * self.cap }
            });
        }
    }

    /// Adds the bias, if there is one, to the scores of the queries and keys within these `lengths`.
    pub(super) fn add_bias<T: Half>(&self, scores: &mut [f32], corner: &Corner, lengths: [u32; 2]) {
        match (self.bias.is_present(), self.bias.wide) {
            (true, true) => self.add::<f32>(scores, corner, lengths),
            (true, false) => self.add::<T>(scores, corner, lengths),
            (false, _) => {}
        }
    }

    fn add<B: Float<Real = f32>>(&self, scores: &mut [f32], corner: &Corner, lengths: [u32; 2]) {
        let (strides, along) = (self.bias.strides, usize::from(corner.columns_are_keys));
        let places: [_; 2] = from_fn(|row| [corner.queries[row], corner.keys[row]]);
        let starts: [_; 2] = from_fn(|row| {
            let at = [corner.batch as i32, corner.heads[row] as i32, places[row][0], places[row][1]];
            let step = |axis: usize| (at[axis] as usize).wrapping_mul(strides[axis]);
            (0..4).fold(self.bias.start.cast::<B>(), |start, axis| start.offset(step(axis))).settled()
        });
        // Worked out ahead of the caller's loop, each column's offset would hold two registers.
        let (stride, mut starts) = (strides[2 + along], starts);
        for (matrix, four) in (0..).zip(scores.as_chunks_mut::<4>().0) {
            for (i, score) in four.iter_mut().enumerate() {
                let (row, column) = strip::place(i);
                let (own, other) = (places[row][along] + 8 * matrix + column as i32, places[row][1 - along]);
                let exists = ((own as u32) < lengths[along]) & ((other as u32) < lengths[1 - along]);
                let [bias] =
                    B::widen([starts[row].offset(column as usize * stride).load_if(exists, B::ZEROED)]);
                // The lowest finite number, which masks often hold, must not become -inf.
                *score += if bias == f32::NEG_INFINITY { bias } else { max_f32(bias * LOG2_E, f32::MIN) };
            }
            starts = starts.each(|start| start.offset(8 * stride).settled());
        }
    }
}
