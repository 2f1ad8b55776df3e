//! The parts of kernels that are plain arithmetic, and need no launch.

use warpsmith_kernels::attention::order::Order;
use warpsmith_kernels::random::Sampler;

#[test]
fn every_tile_is_done_once() {
    for (tiles, section) in (1..=7).flat_map(|tiles| [1, 2, 4, 9].map(|heads| (tiles, heads))) {
        let (order, mut done) = (Order::new([2, 3, tiles], section), [[[0; 7]; 3]; 2]);
        for piece in (0..5).flat_map(|worker| order.share(worker, 5)) {
            assert_eq!((piece.rank + piece.rank_from_end) as usize, tiles - 1);
            done[piece.batch as usize][piece.head as usize][piece.rank as usize] += 1;
        }
        assert_eq!(done, [[core::array::from_fn(|tile| u32::from(tile < tiles)); 3]; 2]);
    }
}

#[test]
fn the_extreme_words_stay_inside_their_intervals() {
    assert_eq!([0, !0].map(Sampler::<f32>::fraction), [0.0, 1f32.next_down()]);
    assert_eq!([0, !0].map(Sampler::<f64>::fraction), [0.0, 1f64.next_down()]);
    assert_eq!([0, !0].map(Sampler::<f32>::positive_fraction), [1.0 / (1u64 << 33) as f32, 1.0]);
    assert_eq!([0, !0].map(Sampler::<f64>::positive_fraction), [f64::EPSILON / 2.0, 1.0]);
}
