//! What the tests share: `warpsmith-testing`, and what only the built-in ops need.

mod batch;
mod fp8;

pub use batch::{HUGE_BATCH, assert_ends_in, huge_batch_ending_in, lone_sample};
pub use fp8::{PlacedFp8, SCALINGS, scale_indices};
pub use warpsmith_testing::*;

use proptest::array::uniform;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use warpsmith::kit::blocks::kernel::Listed;
use warpsmith::kit::simt::Entry;

/// Calls a generic function once for each size of element.
macro_rules! for_each_size {
    ($test:ident($($argument:expr),*)) => {{
        $test::<u8>($($argument),*);
        $test::<warpsmith::bf16>($($argument),*);
        $test::<f32>($($argument),*);
        $test::<i64>($($argument),*);
    }};
}
pub(crate) use for_each_size;

/// The part of a kernel's name before its element type.
pub fn family_of(kernel: &str) -> &str {
    let types = ["_f16_", "_bf16_", "_f32_", "_f64_", "_u8_", "_u16_", "_u32_", "_u64_", "_e4m3_", "_e5m2_"];
    &kernel[..types.iter().filter_map(|name| kernel.find(name)).min().expect("a kernel's name has a type")]
}

/// The filters with which `docs/development.md` takes the sanitizers over every entry.
const SANITIZED_TESTS: [&str; 4] = ["every_kernel", "both_sides", "every_pair", "elements_follow"];

/// The built-in kernels of the families with these names, for the test that launches them all.
pub struct Families<'a>(pub &'a [&'a str]);

impl Listed for Families<'_> {
    fn for_each_entry(&self, visit: &mut dyn FnMut(&'static Entry)) {
        let test = std::thread::current();
        let is_sanitized = SANITIZED_TESTS.iter().any(|filter| test.name().unwrap().contains(filter));
        assert!(is_sanitized, "this test needs one of {SANITIZED_TESTS:?} in its name");
        let entries = warpsmith::kit::built_in_entries().into_iter();
        entries.filter(|entry| self.0.contains(&family_of(entry.name))).for_each(visit);
    }
}

/// A layout, for property tests.
pub fn any_placement() -> impl Strategy<Value = Placement> {
    let mostly_none = || select(&[0u8, 0, 0, 0, 1, 3, 8][..]);
    let arbitrary = (uniform(0u8..4), uniform(mostly_none()), mostly_none())
        .prop_map(|(keys, gaps, shift)| Placement::Arbitrary { keys, gaps, shift });
    prop_oneof![select(&Placement::ALL[..]), arbitrary]
}

/// The second axis varies fastest, and the first slowest.
pub const CHANNELS_LAST: Placement =
    Placement::Arbitrary { keys: [4, 0, 3, 2, 1, 1, 1, 1], gaps: [0; 8], shift: 0 };

/// A layout of images, which mostly has its channels last.
pub fn any_image_placement() -> impl Strategy<Value = Placement> {
    let padded =
        Placement::Arbitrary { keys: [4, 0, 3, 2, 1, 1, 1, 1], gaps: [0, 8, 0, 0, 0, 0, 0, 0], shift: 8 };
    prop_oneof![Just(CHANNELS_LAST), Just(padded), any_placement()]
}

/// A gradient that is overwritten, or that the pass `adds` to.
pub fn target<T: warpsmith::Element>(gradient: &mut Placed<T>, adds: bool) -> warpsmith::Gradient<'_, T> {
    if adds { warpsmith::Accumulate(gradient.view_mut()).into() } else { gradient.view_mut().into() }
}

/// A property test that tries the same `cases` in every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
