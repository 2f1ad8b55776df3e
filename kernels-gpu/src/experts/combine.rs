//! The weighted sum of each token's rows, in the order of its choices.

use warpsmith_blocks::block;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::ids::Ids;
use warpsmith_blocks::octets::{OCTET, Octets, for_own};
use warpsmith_blocks::real::Real;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Arch, Bounds, thread};

/// The launch bounds.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, 256, 2);
/// The rows whose loads are under way together.
const BATCH: usize = 4;

/// The arguments of the forward pass, in which a block has a token.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The experts' results.
    pub x: Octets,
    /// The row of each choice.
    pub rows: Ids,
    /// The f32 weight of each, by token.
    pub weights: Octets,
    /// Receives the sums or, in the backward pass, has their gradient.
    pub y: Octets,
    /// Whether they are added to its contents.
    pub accumulates: bool,
}

/// Those of the backward pass, in which a block has a row.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct BackwardArgs {
    /// What the forward pass had.
    pub forward: Args,
    /// The token of each row.
    pub tokens: Ids,
    /// Receives the gradient of `x`.
    pub dx: Octets,
    /// Receives that of the weights.
    pub dweights: Octets,
}

pub(super) fn forward<T: Float<Real = f32>>(args: &Args) {
    block::make_way();
    let (token, choices, width) = (thread::block_idx_x() as usize, args.weights.width, args.y.width);
    for_own(width, |column| {
        let (mut sums, mut first) =
            (args.y.load::<T>([0, token, if args.accumulates { column } else { width }]), 0);
        while first < choices {
            let own: [_; BATCH] = from_fn(|i| (first + i).min(choices - 1));
            let rows = args.rows.read_all(own.each(|choice| token * choices + choice));
            let terms: [_; BATCH] = from_fn(|i| {
                let row = args.rows.check(rows[i], column == 0).filter(|_| first + i < choices);
                let weight = args.weights.at([0, token, own[i]]).load_if(row.is_some(), 0.0);
                (weight, args.x.load::<T>(row.map_or([0, 0, width], |row| [0, row, column])))
            });
            for (weight, values) in &terms {
                sums = from_fn(|i| values[i].fma(*weight, sums[i]));
            }
            first += BATCH;
        }
        args.y.store::<T>([0, token, column], sums);
    });
}

pub(super) fn backward<T: Float<Real = f32>>(args: &BackwardArgs) {
    let (Args { x, rows, weights, y: dy, .. }, row) = (&args.forward, thread::block_idx_x() as usize);
    let leads = thread::thread_idx_x() == 0;
    let Some(token) = args.tokens.get(row, leads) else { return };
    let is_own = |choice: &usize| rows.read(token * weights.width + choice) == row as i64;
    let Some(choice) = (0..weights.width).find(is_own) else { return };
    let (weight, mut dot): (f32, f32) = (weights.at([0, token, choice]).load(), 0.0);
    for_own(x.width, |column| {
        let (dy, x) = (dy.load::<T>([0, token, column]), x.load::<T>([0, row, column]));
        dot = (0..OCTET).fold(dot, |dot, i| dy[i].fma(x[i], dot));
        args.dx.store::<T>([0, row, column], dy.each(|dy| dy * weight));
    });
    let dot = block::reduce(0, [dot], 0.0, |a, b| a + b);
    args.dweights.at([0, token, choice]).store_if(leads, dot);
}
