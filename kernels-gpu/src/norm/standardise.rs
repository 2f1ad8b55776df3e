//! Bringing a row to mean 0 and variance 1, whatever finite numbers it holds.
//!
//! Plain sums do for nearly every row. They fail where squares overflow or underflow, and where the row is so nearly
//! constant that the rounding of its mean is a large part of its spread. Such a row is scaled, and measured again.

use super::Norm;
use warpsmith_blocks::real::{Real, select};
use warpsmith_blocks::row::{Expression, Fragment, Row, Share, Shifted};
use warpsmith_simt::compact::outlined;
use warpsmith_simt::thread;

/// A standard deviation below this share of the mean has the mean measured again.
const LEAST_SPREAD: f64 = 1.0 / 256.0;

#[derive(Clone, Copy)]
struct Statistics<R> {
    mean: R,
    rstd: R,
    /// What standardises the shifted row, which may have been scaled too.
    factor: R,
}

/// The least variance that plain sums resolve beside this `mean`. It is infinite long before `x - mean` can overflow.
fn least_variance<R: Real>(mean: R) -> R {
    let deviation = mean * R::of(LEAST_SPREAD);
    deviation * deviation
}

fn can_centre<R: Real>(mean: R) -> bool {
    least_variance(mean) < R::INFINITY
}

impl Norm {
    /// `values` with mean 0 if centred, and mean square 1. Saves the statistics that are asked for.
    pub fn standardise<S: Share, E: Expression<S>>(
        &self,
        row: Row<S>,
        values: Fragment<S, E>,
    ) -> Fragment<S, impl Expression<S> + use<S, E>> {
        let pack = |slot| values.pack(slot);
        let (x, factor) = self.measure(row, Fragment::new(outlined(&pack)));
        x.of(values).get() * factor
    }

    /// `values`, centred if they should be, and the factor that then standardises them.
    fn measure<S: Share, E: Expression<S>>(&self, row: Row<S>, values: E) -> (Shifted<S, E>, S::Real) {
        let mut x = Shifted::new(row, values);
        let moments = self.centre(row, values, &mut x, can_centre);
        let factor = self.settle(row, &mut x, moments);
        (x, factor)
    }

    /// For `values` whose mean and variance have been summed elsewhere: the `[scale, shift, factor]` with which
    /// `(values * scale - shift) * factor` is standard. Saves the statistics that are asked for.
    pub fn steps<S: Share>(
        &self,
        row: Row<S>,
        values: impl Expression<S>,
        moments: [S::Real; 2],
    ) -> [S::Real; 3] {
        let mut x = Shifted::new(row, values);
        x.subtract(row, select(can_centre(moments[0]), moments[0], S::Real::ZERO));
        let factor = self.settle(row, &mut x, moments);
        [x.scale, x.shift, factor]
    }

    /// The factor that standardises `x`, which plain sums have centred and measured. It does both again if they failed.
    fn settle<S: Share, E: Expression<S>>(
        &self,
        row: Row<S>,
        x: &mut Shifted<S, E>,
        [mean, variance]: [S::Real; 2],
    ) -> S::Real {
        let total = variance + self.eps.get();
        let mut statistics = Statistics { mean, rstd: total.rsqrt(), factor: total.rsqrt() };

        let in_range = (total >= S::Real::MIN_POSITIVE) & (total < S::Real::INFINITY);
        let is_doubtful = row.exists() & !(in_range & (variance >= least_variance(mean)));
        if row.any_in_company(is_doubtful) {
            core::hint::cold_path();
            let again = self.measure_again(row, x, is_doubtful);
            if is_doubtful {
                statistics = again;
            }
        }
        row.store_scalar(self.mean.cast(), statistics.mean);
        row.store_scalar(self.rstd.cast(), statistics.rstd);
        statistics.factor
    }

    /// The mean and the variance of `values`, which are `x` as it is. The mean is subtracted from `x` if it
    /// `is_wanted`.
    fn centre<S: Share, E: Expression<S>>(
        &self,
        row: Row<S>,
        values: impl Expression<S>,
        x: &mut Shifted<S, E>,
        is_wanted: impl Fn(S::Real) -> bool,
    ) -> [S::Real; 2] {
        // Passes over shared memory take time, where those over registers do not.
        let in_one_pass = S::CACHED && self.centred;
        let [mean, spread] = match in_one_pass {
            true => row.mean_and_spread(values),
            false => [if self.centred { row.mean(values) } else { S::Real::ZERO }, S::Real::ZERO],
        };
        // Centring first keeps a large mean from cancelling the variance's digits.
        x.subtract(row, select(is_wanted(mean), mean, S::Real::ZERO));
        [mean, row.per_column(if in_one_pass { spread } else { row.dot(x.get(), x.get()) })]
    }

    /// Scales `x` to about 1, and centres it twice: the second mean is what rounding the first one lost. A row for
    /// which this is not `wanted` only keeps others company, and stays as it is.
    fn measure_again<S: Share, E: Expression<S>>(
        &self,
        row: Row<S>,
        x: &mut Shifted<S, E>,
        wanted: bool,
    ) -> Statistics<S::Real> {
        let root_eps = self.root_eps.get::<S::Real>();
        let unit = row.max(x.get().map(Real::abs)).max(x.shift.abs()).max(root_eps).binade();
        x.multiply(select(wanted, unit.recip(), S::Real::ONE));
        let mut variance = S::Real::ZERO;
        for round in 0..thread::opaque(1 + u32::from(self.centred)) {
            // After an infinite mean, the second is NaN, and should not replace it.
            [_, variance] = self.centre(row, x.get(), x, |mean| wanted & ((round == 0) | !mean.is_nan()));
        }

        let total = (root_eps * x.scale).fma(root_eps * x.scale, variance);
        // Only a constant row has so little, and then `eps` is all there is, at any scale.
        let is_constant = total < S::Real::MIN_POSITIVE;
        let factor = select(is_constant, root_eps.recip(), total.rsqrt());
        Statistics { mean: x.shift * unit, rstd: select(is_constant, factor, factor * x.scale), factor }
    }
}

/// `(x - mean) * rstd`, from saved statistics. Halving costs nothing, and keeps the difference from overflowing.
#[inline]
pub fn standardised_value<R: Real>(x: R, [mean, rstd]: [R; 2]) -> R {
    let half = R::of(0.5);
    x.fma(half, -mean * half) * (rstd + rstd)
}

/// The same, of a row.
#[inline]
pub fn standardised_again<S: Share, E: Expression<S>>(
    x: Fragment<S, E>,
    mean: S::Real,
    rstd: S::Real,
) -> Fragment<S, impl Expression<S> + use<S, E>> {
    x.map(move |x| standardised_value(x, [mean, rstd]))
}
