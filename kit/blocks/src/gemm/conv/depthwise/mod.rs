//! Convolution of each channel alone. A thread has `V` channels of a *strip* of neighbouring windows.
//!
//! | kernels | take |
//! |---|---|
//! | [`rolling`] | 16-bit images, and the small, square windows of most networks |
//! | [`strips`] | anything |

pub mod rolling;
pub mod strips;

use crate::block::in_turns;
use crate::real::Real;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Global, Shared, thread};

/// The sums of a weight's gradient. The grid's first two axes are the sets of packs, and the splits.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Partials {
    /// Receives them, by split, tap and channel.
    pub start: Global<u8>,
    /// Down and across.
    pub taps: [u32; 2],
    /// Those of an image, without the padding.
    pub channels: u32,
    /// The packs of a set, which neighbouring threads have.
    pub packs_together: u32,
}

impl Partials {
    /// Sums the square of `K` taps a side that starts at `corner`. The threads that have one pack take the `items` in turn,
    /// and `add` each, given its index and their first channel. Shared memory has room for the sums of all `threads`.
    fn sum<R: Real, const V: usize, const K: usize>(
        &self,
        threads: u32,
        corner: [u32; 2],
        items: usize,
        mut add: impl FnMut(usize, u32, &mut [[[R; V]; K]; K]),
    ) {
        let (together, side) = (self.packs_together.max(1), K as u32);
        let (members, member, first_channel) = (
            threads / together,
            thread::thread_idx_x() / together,
            thread::block_idx_x() * together * V as u32,
        );
        let channel = first_channel + thread::thread_idx_x() % together * V as u32;
        let (mut sums, mut index) =
            ([[[R::ZERO; V]; K]; K], (thread::block_idx_y() * members + member) as usize);
        while member < members && channel < self.channels && index < items {
            add(index, channel, &mut sums);
            index += (thread::grid_dim_y() * members) as usize;
        }

        let cell = |tap: u32, thread: u32| Shared::<[R; V]>::base().offset(tap * threads + thread);
        (0..).zip(sums.as_flattened()).for_each(|(tap, &sums)| cell(tap, thread::thread_idx_x()).store(sums));
        thread::sync_threads();
        in_turns(0..side * side * together, |index| {
            let (tap, pack, mut total) = (index / together, index % together, [R::ZERO; V]);
            for member in 0..members {
                let sums = cell(tap, member * together + pack).load();
                total = from_fn(|i| total[i] + sums[i]);
            }
            let ([row, column], channel) =
                ([corner[0] + tap / side, corner[1] + tap % side], first_channel + pack * V as u32);
            let tap = (thread::block_idx_y() * self.taps[0] + row) as usize * self.taps[1] as usize
                + column as usize;
            let to = self.start.cast().offset(tap * self.channels as usize + channel as usize);
            let exists = row < self.taps[0] && column < self.taps[1];
            (0..V).for_each(|i| {
                to.offset(i).store_if(exists && channel + (i as u32) < self.channels, total[i])
            });
        });
    }
}
