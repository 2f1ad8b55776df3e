//! Ops that turn rows into a row of the same width. An entry here is all that one needs to be tested, and to be in the
//! benchmark, which includes this file.

use warpsmith::*;

type Call<T> = fn(&Stream, &[View<T>], ViewMut<T>) -> Result<()>;

pub struct RowOp<T> {
    /// That of its kernel family.
    pub name: &'static str,
    /// How many inputs are `[rows, width]`. They come first.
    pub matrices: usize,
    /// How many are `[width]`.
    pub vectors: usize,
    pub call: Call<T>,
    /// A row of the result, from that row of each input.
    pub reference: fn(&[&[f64]]) -> Vec<f64>,
    /// The size of the terms that may cancel in a result, or 0 if none do.
    pub scale: f64,
}

impl<T> RowOp<T> {
    pub fn input_shapes(&self, rows: usize, width: usize) -> Vec<Vec<usize>> {
        [vec![vec![rows, width]; self.matrices], vec![vec![width]; self.vectors]].concat()
    }
}

pub fn log_softmax_of(x: &[f64]) -> Vec<f64> {
    let max = x.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let log_sum = x.iter().map(|x| (x - max).exp()).sum::<f64>().ln();
    x.iter().map(|x| x - max - log_sum).collect()
}

/// An entry is `name(matrices..; vectors..)`. Each input is a view in its `call`, and a row in its `reference`.
macro_rules! row_ops {
    ($($name:ident($($matrix:ident),+ $(; $($vector:ident),+)?) {
        call: |$stream:ident, $y:ident| $call:expr,
        reference: $reference:expr,
        scale: $scale:expr,
    })*) => {
        pub fn all<T: Float>() -> Vec<RowOp<T>> {
            vec![$(RowOp {
                name: stringify!($name),
                matrices: [$(stringify!($matrix)),+].len(),
                vectors: <[&str]>::len(&[$($(stringify!($vector)),+)?]),
                call: |$stream, inputs, $y| {
                    let [$($matrix,)+ $($($vector),+)?] = *inputs else { panic!("a wrong number of inputs") };
                    $call
                },
                reference: |inputs| {
                    let [$($matrix,)+ $($($vector),+)?] = *inputs else { panic!("a wrong number of inputs") };
                    $reference
                },
                scale: $scale,
            }),*]
        }

        tests_for!($($name),*);
    };
}

row_ops! {
    softmax(x) {
        call: |stream, y| softmax_into(stream, x, 1, y),
        reference: log_softmax_of(x).into_iter().map(f64::exp).collect(),
        scale: 0.0,
    }
    log_softmax(x) {
        call: |stream, y| log_softmax_into(stream, x, 1, y),
        reference: log_softmax_of(x),
        scale: 1.0,
    }
}
