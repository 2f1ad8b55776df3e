//! Proof that a test launches every entry of some kernel families.

use std::cell::RefCell;
use std::collections::BTreeSet;
use warpsmith::{Result, Stream};

/// The part of a kernel's name before its element type.
pub fn family_of(kernel: &str) -> &str {
    let types = ["_f16_", "_bf16_", "_f32_", "_f64_", "_u8_", "_u16_", "_u32_", "_u64_"];
    &kernel[..types.iter().filter_map(|name| kernel.find(name)).min().expect("a kernel's name has a type")]
}

/// Runs ops and notes their kernels.
pub struct Coverage<'a> {
    pub stream: &'a Stream,
    launched: RefCell<BTreeSet<&'static str>>,
}

impl<'a> Coverage<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, launched: RefCell::default() }
    }

    /// Plans `calls`, and then makes them.
    #[track_caller]
    pub fn run<R>(&self, mut calls: impl FnMut() -> Result<R>) -> R {
        self.launched.borrow_mut().extend(self.stream.plan(&mut calls).unwrap().kernels());
        calls().unwrap()
    }

    #[track_caller]
    pub fn assert_launched_all(&self, families: &[&str]) {
        let (device, launched) = (self.stream.device(), self.launched.borrow());
        let is_missed = |kernel: &&str| families.contains(&family_of(kernel)) && !launched.contains(kernel);
        let missed: Vec<_> = device.kernels().filter(is_missed).collect();
        assert!(missed.is_empty(), "never launched on {device}: {missed:?}");
    }
}

/// Runs `test` on each device, and makes sure that it launches every entry of `families` there. The executor and
/// the GPU need not launch again as Hopper what they have launched as a portable device.
pub fn cover_on_each_device(families: &[&str], test: impl Fn(&Coverage)) {
    let mut by_back_end = [BTreeSet::new(), BTreeSet::new()];
    for stream in super::streams().iter().rev() {
        let coverage = Coverage::new(stream);
        test(&coverage);
        let so_far = &mut by_back_end[usize::from(stream.device().is_gpu())];
        so_far.extend(coverage.launched.take());
        coverage.launched.replace(so_far.clone());
        coverage.assert_launched_all(families);
    }
}
