//! BatchNorm's launches.

use crate::{DType, Result};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::octets::OCTET;
use warpsmith_blocks::walk::Width;
use warpsmith_kernels::norm::batch::{self, Channels, Cut, ITEMS, MergeArgs, STEPS, THREADS, TURN};
use warpsmith_runtime::kit::{Call, Layout, Operand};
use warpsmith_simt::{Geometry, Global};

/// A part has more turns, up to the most, as long as each multiprocessor has so many elements for each.
const TURN_ELEMENTS: usize = 1 << 16;
const MOST_TURNS: usize = 8;

pub struct Passes {
    pub cut: Cut,
    dtype: DType,
    width: Width,
}

/// `operand` as `[N, L, C]`, if its last axes merge.
fn by_places(operand: &Operand) -> Option<Operand> {
    let Layout { shape, strides, offset } = operand.layout;
    let strides = [strides[0], operand.layout.merged_stride(2..operand.rank())?, strides[1]].into();
    Some(operand.with(Layout {
        shape: [shape[0], shape[2..].iter().product(), shape[1]].into(),
        strides,
        offset,
    }))
}

impl Passes {
    /// For `x`, `dy` and the output, which have one shape `[N, C, ...]`, and the saved `mean`.
    pub fn new(call: &mut Call, mut operands: [Option<Operand>; 3], mean: Global<u8>) -> Result<Self> {
        for (index, operand) in
            operands.iter_mut().enumerate().filter_map(|(index, operand)| Some((index, operand.as_mut()?)))
        {
            if by_places(operand).is_none() {
                *operand = if index == 2 { call.staged(operand, false)? } else { call.dense_copy(operand)? };
            }
            *operand = by_places(operand).expect("it is dense");
        }
        let x = operands[0].expect("there is an input");
        let (dtype, [samples, places, channels]) = (x.dtype, [0, 1, 2].map(|axis| x.shape()[axis]));
        let pitch = |operand: &Operand| {
            operand.layout.merged_stride(0..2).filter(|_| operand.has_whole_packs(dtype.lanes()))
        };
        let width = if operands.iter().flatten().all(|operand| pitch(operand).is_some()) {
            Width::Packed
        } else {
            Width::Single
        };
        let described = |operand: Operand| {
            let (strides, planes) = (operand.layout.strides, operand.with(operand.layout.t()));
            let place = pitch(&operand).filter(|_| width == Width::Packed).unwrap_or(strides[1]);
            let has_octets = places.is_multiple_of(OCTET) && planes.has_whole_packs(dtype.lanes());
            Channels { start: operand.pointer(), strides: [strides[0], strides[2], place], has_octets }
        };
        let turns = (x.len() / (TURN_ELEMENTS * call.multiprocessors() as usize)).clamp(1, MOST_TURNS);
        let cut = Cut {
            operands: operands.map(|operand| described(operand.unwrap_or(x))),
            channels,
            packs: Divisor::new(channels / width.lanes(dtype.on_device())),
            places: Divisor::new(places),
            len: samples * places,
            part_len: turns * TURN,
            parts: 0,
            partials: Global::NULL,
            steps: call.scratch(dtype.real(), &[channels, STEPS])?.pointer(),
            mean,
            accumulate: operands[2].is_some_and(|output| output.accumulate),
        };
        Ok(Self { cut, dtype, width })
    }

    fn parts(&self) -> usize {
        self.cut.len.div_ceil(self.cut.part_len)
    }

    /// Leaves the sums of each part.
    pub fn sum(&mut self, call: &mut Call, family: &Family<Cut, Width>) -> Result<()> {
        self.cut.parts = self.parts();
        self.cut.partials =
            call.scratch(DType::F64, &[self.cut.channels, self.cut.parts, batch::MOST_SUMS])?.pointer();
        self.launch(call, family, batch::shared_bytes(self.width.lanes(self.dtype.on_device())))
    }

    pub fn merge(&self, call: &mut Call, args: MergeArgs, is_backward: bool) -> Result<()> {
        let geometry = Geometry::new(call.blocks(self.cut.channels.div_ceil(ITEMS as usize))?, THREADS);
        // SAFETY: each vector is dense and has an element for each channel, which is one warp's.
        unsafe {
            call.launch(
                batch::MERGE.get(self.dtype.on_device(), is_backward),
                geometry,
                &MergeArgs { cut: self.cut, ..args },
            )
        }
    }

    /// Writes the output.
    pub fn sweep(&self, call: &mut Call, family: &Family<Cut, Width>) -> Result<()> {
        self.launch(call, family, 0)
    }

    fn launch(&self, call: &mut Call, family: &Family<Cut, Width>, shared_bytes: u32) -> Result<()> {
        let items = self.parts() * self.cut.channels / self.width.lanes(self.dtype.on_device());
        let geometry = Geometry::new(call.blocks(items.div_ceil(ITEMS as usize))?, THREADS)
            .with_shared_bytes(shared_bytes);
        // SAFETY: the operands have these strides, and each element and each partial sum is one thread's.
        unsafe { call.launch(family.get(self.dtype.on_device(), self.width), geometry, &self.cut) }
    }
}
