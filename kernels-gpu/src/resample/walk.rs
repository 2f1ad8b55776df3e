//! The pixels that a thread reads, for each place of its column in a band of rows.
//!
//! Finding them takes more instructions than a pack's arithmetic. So a thread finds its columns once, and each lane of a warp
//! finds one row for all of them.

use super::axis::{Axis, Reach};
use core::ops::Range;
use warpsmith_blocks::real::Real;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::warp::{self, WARP_SIZE};

/// A row or a column that is read.
#[derive(Clone, Copy)]
struct Term<R> {
    source: u32,
    /// Its place among the window's, if it exists.
    tap: Option<u32>,
    weight: R,
}

impl<R: Real> Term<R> {
    /// The `nth` of the `sources` of the place at `index`. `shares` gives those of an output.
    fn new<const BACKWARD: bool>(
        axis: &Axis,
        (index, sources): (u32, Reach<R>),
        nth: u32,
        shares: impl FnOnce(u32) -> Reach<R>,
    ) -> Self {
        let exists = nth < sources.count;
        if !BACKWARD {
            let source = sources.first.wrapping_add(nth.wrapping_mul(axis.dilation.divisor));
            return Self { source, tap: exists.then_some(nth), weight: sources.weight(nth) };
        }
        let source = (sources.first + nth).min(axis.outputs - 1);
        let reach = shares(source);
        let tap = axis.tap(&reach, index).filter(|_| exists);
        Self { source, tap, weight: reach.weight(tap.unwrap_or(0)) }
    }
}

/// A function of rows that a warp asks for together, and mostly in order.
struct ByLanes<R, F> {
    find: F,
    first: u32,
    own: Reach<R>,
}

impl<R: Real, F: Fn(u32) -> Reach<R>> ByLanes<R, F> {
    fn new(find: F) -> Self {
        Self { find, first: 1 << 31, own: Reach::even(0, 0, 0) }
    }

    /// For a `row` of so many.
    fn get(&mut self, row: u32, rows: u32) -> Reach<R> {
        if row.wrapping_sub(self.first) >= WARP_SIZE {
            (self.first, self.own) = (row, (self.find)((row + warp::lane_id_x()).min(rows - 1)));
        }
        let (Reach { first, count, weights, divisor }, lane) = (self.own, row - self.first);
        let ([first, count], weights) = (warp::shuffle([first, count], lane), warp::shuffle(weights, lane));
        Reach { first, count, weights, divisor: warp::shuffle(divisor, lane) }
    }
}

/// What is done with the pixels of each place.
pub trait Gather<R> {
    /// What is loaded for one.
    type Pixel: Copy;
    /// What is kept from one to the next.
    type Total;

    fn start(&self) -> Self::Total;
    fn load(&self, place: [u32; 2], exists: bool) -> Self::Pixel;
    /// `tap` counts the pixels of a window that are in the image, with a whole row of the window between rows.
    fn add(&self, total: &mut Self::Total, pixel: Self::Pixel, tap: u32, weight: R);
    fn finish(&self, place: [u32; 2], total: Self::Total, divisor: Option<R>);
}

/// Gathers the outputs of a `column` in these `rows`, or if it goes `BACKWARD` the gradients of those pixels, and loads so many
/// `TAPS` of a row together. A whole warp calls it, with the same rows.
pub fn walk<R: Real, G: Gather<R>, const TAPS: usize, const BACKWARD: bool>(
    gather: &G,
    [down, across]: &[Axis; 2],
    (rows, column): (Range<u32>, u32),
) {
    let sources = |axis: &Axis, index| if BACKWARD { axis.readers(index) } else { axis.reach::<R>(index) };
    let columns = sources(across, column);
    let terms_from = |left: u32| -> [Term<R>; TAPS] {
        from_fn(|i| {
            Term::new::<BACKWARD>(across, (column, columns), left + i as u32, |output| across.shares(output))
        })
    };
    let (first_terms, mut of_rows) = (terms_from(0), ByLanes::new(|row| sources(down, row)));
    let mut shares = ByLanes::new(|output| down.shares(output));
    for row in rows.clone() {
        let (sources, mut total) = (of_rows.get(row, rows.end), gather.start());
        for nth in 0..sources.count {
            let of_row =
                Term::new::<BACKWARD>(down, (row, sources), nth, |output| shares.get(output, down.outputs));
            let Some(row_tap) = of_row.tap else { continue };
            let mut add = |terms: [Term<R>; TAPS]| {
                let pixels: [_; TAPS] =
                    from_fn(|i| gather.load([of_row.source, terms[i].source], terms[i].tap.is_some()));
                for (&pixel, term) in pixels.iter().zip(&terms) {
                    if let Some(tap) = term.tap {
                        gather.add(
                            &mut total,
                            pixel,
                            row_tap * across.kernel + tap,
                            of_row.weight * term.weight,
                        );
                    }
                }
            };
            add(first_terms);
            let mut left = TAPS as u32;
            while left < columns.count {
                add(terms_from(left));
                left += TAPS as u32;
            }
        }
        // A gradient's divisors are in its weights.
        gather.finish([row, column], total, (!BACKWARD).then(|| sources.divisor * columns.divisor));
    }
}
