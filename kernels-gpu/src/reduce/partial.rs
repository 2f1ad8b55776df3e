//! The result of reducing some of the elements, and how the results of a team's threads become one.

use core::hint::select_unpredictable;
use warpsmith_blocks::real::Real;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Shared, thread};

use super::THREADS;

/// What is computed. A mean is a sum with a divisor, and a minimum the maximum of the negated values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Sum,
    /// The root of the sum of the squares.
    Norm,
    Max,
    Argmax,
}

#[derive(Clone, Copy)]
pub struct Partial<R> {
    pub value: R,
    /// Where in its part the value is. Only [`Kind::Argmax`] keeps track.
    pub position: u32,
}

/// A thread's result so far, over packs of a row that come in ascending order.
pub(super) struct Running<R, const V: usize> {
    kind: Kind,
    sign: f64,
    /// Its position is that of a pack.
    total: Partial<R>,
    /// That pack. Argmax searches only this one for a position.
    best: [R; V],
}

impl<R: Real, const V: usize> Running<R, V> {
    pub fn new(kind: Kind, sign: f64) -> Self {
        Self { kind, sign, total: kind.identity(), best: [kind.identity().value; V] }
    }

    /// A value that changes no result.
    pub fn neutral(&self) -> R {
        self.kind.signed(self.kind.identity().value, self.sign)
    }

    pub fn add(&mut self, position: u32, pack: [R; V]) {
        let (kind, pack) = (self.kind, pack.each(|value| self.kind.signed(value, self.sign)));
        let combine =
            |value, lane| if kind.is_sum() { value + pack[lane] } else { R::max(value, pack[lane]) };
        let own = Partial { value: (1..V).fold(pack[0], combine), position };
        let stays = self.total.beats(own);
        self.best = from_fn(|lane| select_unpredictable(stays, self.best[lane], pack[lane]));
        self.total = kind.append(self.total, own);
    }

    pub fn finish(self) -> Partial<R> {
        let Partial { value, position } = self.total;
        let is_it = |lane: usize| (self.best[lane] == value) | self.best[lane].is_nan();
        let lane = (0..V - 1).rfold(V - 1, |later, lane| select_unpredictable(is_it(lane), lane, later));
        Partial { value, position: position + lane as u32 }
    }
}

impl<R: Real> Partial<R> {
    /// Whether argmax prefers it to a `later` one.
    fn beats(self, later: Self) -> bool {
        self.value.is_nan() | (later.value <= self.value)
    }
}

impl Kind {
    /// Whether terms are added.
    pub fn is_sum(self) -> bool {
        matches!(self, Self::Sum | Self::Norm)
    }

    /// The result of no elements. If nothing beats -inf, the first element is -inf too.
    pub(super) fn identity<R: Real>(self) -> Partial<R> {
        Partial { value: if self.is_sum() { R::ZERO } else { -R::INFINITY }, position: 0 }
    }

    /// An input, as it is combined.
    pub(super) fn signed<R: Real>(self, value: R, sign: f64) -> R {
        if self == Self::Max { value * R::of(sign) } else { value }
    }

    /// Combines results of which `later` is known to come second.
    pub(super) fn append<R: Real>(self, earlier: Partial<R>, later: Partial<R>) -> Partial<R> {
        match self {
            Self::Sum | Self::Norm => Partial { value: earlier.value + later.value, position: 0 },
            Self::Max => Partial { value: earlier.value.max(later.value), position: 0 },
            Self::Argmax => select(earlier.beats(later), earlier, later),
        }
    }

    fn merge<R: Real>(self, a: Partial<R>, b: Partial<R>) -> Partial<R> {
        let in_order = self != Self::Argmax || a.position <= b.position;
        self.append(select(in_order, a, b), select(in_order, b, a))
    }

    /// Merges the results of the threads in a team of `team` that are a multiple of `across` apart. The
    /// team's first `across` threads get the totals.
    pub(super) fn merge_team<R: Real, const V: usize>(
        self,
        mut own: [Partial<R>; V],
        across: u32,
        team: u32,
    ) -> [Partial<R>; V] {
        let tracked = self == Self::Argmax;
        let mut distance = across;
        while distance < team.min(WARP_SIZE) {
            own = own.each(|own| {
                let position = if tracked { warp::shuffle_xor(own.position, distance) } else { 0 };
                self.merge(own, Partial { value: warp::shuffle_xor(own.value, distance), position })
            });
            distance *= 2;
        }
        if team <= WARP_SIZE {
            return own;
        }

        let thread = thread::thread_idx_x();
        let values = Shared::<R>::base().offset(thread);
        let positions = Shared::<R>::base().offset(V as u32 * THREADS).cast::<u32>().offset(thread);
        for (lane, own) in own.iter().enumerate() {
            values.offset(lane as u32 * THREADS).store(own.value);
            if tracked {
                positions.offset(lane as u32 * THREADS).store(own.position);
            }
        }
        thread::sync_threads();
        while distance < team && thread & (team - 1) < across {
            own = from_fn(|lane| {
                let other = lane as u32 * THREADS + distance;
                let position = if tracked { positions.offset(other).load() } else { 0 };
                self.merge(own[lane], Partial { value: values.offset(other).load(), position })
            });
            distance += WARP_SIZE;
        }
        own
    }

    /// A block's shared memory, where each thread has `results` values of `value_bytes`.
    pub const fn shared_bytes(self, results: usize, value_bytes: usize) -> u32 {
        let position_bytes = if matches!(self, Self::Argmax) { size_of::<u32>() } else { 0 };
        let results = if matches!(self, Self::Norm) { results * super::norm::SUMS } else { results };
        THREADS * (results * (value_bytes + position_bytes)) as u32
    }
}

fn select<R: Real>(condition: bool, then: Partial<R>, otherwise: Partial<R>) -> Partial<R> {
    Partial {
        value: select_unpredictable(condition, then.value, otherwise.value),
        position: select_unpredictable(condition, then.position, otherwise.position),
    }
}
