//! The operands of an update, and the launches for one tensor and for many.

use crate::{DType, Float, Result, View, ViewMut};
use std::marker::PhantomData;
use warpsmith_blocks::walk::SLOTS;
use warpsmith_kernels::adamw::{ADAMW, Args, Flat, MANY, MOST_TENSORS, ManyArgs, Settings, THREADS, Table};
use warpsmith_runtime::kit::{Call, Operand, Operands, Order, RawView};
use warpsmith_simt::{Geometry, Global};

/// The tensors of [`AdamW::update_all`](crate::AdamW::update_all). `R` is the type of the weights and the moments.
#[derive(Debug)]
#[must_use]
pub struct AdamWTensors<'a, R = f32> {
    tensors: Vec<Views<'a>>,
    real: PhantomData<&'a mut R>,
}

impl<R: Float> Default for AdamWTensors<'_, R> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, R: Float> AdamWTensors<'a, R> {
    /// None yet.
    pub fn new() -> Self {
        Self { tensors: Vec::new(), real: PhantomData }
    }

    /// The operands of [`AdamW::update`](crate::AdamW::update) as well.
    pub fn include<G: Float<Accumulator = R>>(
        mut self,
        gradient: impl Into<View<'a, G>>,
        weights: impl Into<ViewMut<'a, R>>,
        m: impl Into<ViewMut<'a, R>>,
        v: impl Into<ViewMut<'a, R>>,
    ) -> Self {
        let state = [weights.into().raw(), m.into().raw(), v.into().raw()];
        self.tensors.push(Views { gradient: gradient.into().raw(), state, rounded: None });
        self
    }

    pub(super) fn launch(&self, call: &mut Call, settings: Settings) -> Result<()> {
        let mut sorted: Vec<_> = self.tensors.iter().collect();
        sorted.sort_by_key(|views| views.gradient.dtype() as usize);
        let alike = sorted.chunk_by(|a, b| a.gradient.dtype() == b.gradient.dtype());
        alike
            .flat_map(|alike| alike.chunks(MOST_TENSORS))
            .try_for_each(|some| call.apart(|call| launch_together(call, some, settings)))
    }
}

impl<'a> AdamWTensors<'a, f32> {
    /// Those of [`AdamW::update_rounding`](crate::AdamW::update_rounding) as well.
    pub fn include_rounding<G: Float<Accumulator = f32>, T: Float>(
        mut self,
        gradient: impl Into<View<'a, G>>,
        weights: impl Into<ViewMut<'a, f32>>,
        m: impl Into<ViewMut<'a, f32>>,
        v: impl Into<ViewMut<'a, f32>>,
        rounded: impl Into<ViewMut<'a, T>>,
    ) -> Self {
        let state = [weights.into().raw(), m.into().raw(), v.into().raw()];
        self.tensors.push(Views {
            gradient: gradient.into().raw(),
            state,
            rounded: Some(rounded.into().raw()),
        });
        self
    }
}

#[derive(Debug)]
pub struct Views<'a> {
    pub gradient: RawView<'a>,
    /// The weights and both moments.
    pub state: [RawView<'a>; 3],
    pub rounded: Option<RawView<'a>>,
}

/// The same, checked.
pub struct Update {
    gradient: Operand,
    pub state: [Operand; 3],
    rounded: Option<Operand>,
    narrow: DType,
}

impl Views<'_> {
    pub fn register(&self, call: &mut Call) -> Result<Update> {
        let (gradient, weights) =
            (call.input("gradient", self.gradient)?, call.output("weights", self.state[0])?);
        let (m, v) = (call.output("m", self.state[1])?, call.output("v", self.state[2])?);
        let rounded = call.optional_output("rounded", self.rounded)?;
        call.expect_shapes([Some(&gradient), Some(&m), Some(&v), rounded.as_ref()], &weights.shape())?;
        match rounded.map_or(DType::Bf16, |rounded| rounded.dtype) {
            narrow @ (DType::F16 | DType::Bf16) => {
                Ok(Update { gradient, state: [weights, m, v], rounded, narrow })
            }
            other => Err(call.invalid("rounded", "f16 or bf16", other)),
        }
    }
}

impl Update {
    pub fn launch(&self, call: &mut Call, settings: Settings) -> Result<()> {
        let Self { gradient, state: [weights, m, v], rounded, narrow } = self;
        let operands = Operands {
            inputs: [weights, m, v, gradient],
            outputs: [Some(weights), Some(m), Some(v), rounded.as_ref()],
            order: Order::Fastest,
        };
        let args = |walk| Args { walk, settings, rounded: narrow.on_device() };
        // SAFETY: the kernel reads the gradient's type, and computes in that of the weights, the moments and the
        // settings, which fills an access.
        unsafe { operands.launch(call, &ADAMW, gradient.dtype.on_device(), args) }
    }

    fn flat(&self) -> Option<Flat> {
        let Self { gradient, state: state @ [weights, m, v], rounded, narrow } = self;
        let all = || state.iter().chain([gradient]).chain(rounded);
        let is_alike =
            |other: &Operand| other.layout.axes().zip(weights.layout.axes()).all(|(a, b)| a.0 == 1 || a == b);
        let is_packed =
            |it: &Operand| it.address().is_multiple_of((weights.dtype.lanes() * it.dtype.size()) as u64);
        (weights.layout.span() == weights.len() && all().all(is_alike)).then(|| Flat {
            inputs: [weights, m, v, gradient].map(Operand::pointer),
            rounded: rounded.as_ref().map_or(Global::NULL, Operand::pointer),
            len: weights.len(),
            narrow: narrow.on_device(),
            is_packed: all().all(is_packed),
        })
    }
}

/// The `tensors` fit one table, and have one type of gradient.
fn launch_together(call: &mut Call, tensors: &[&Views], settings: Settings) -> Result<()> {
    let dtype = tensors[0].gradient.dtype();
    let unused = Flat {
        inputs: [Global::NULL; 4],
        rounded: Global::NULL,
        len: 0,
        narrow: dtype.on_device(),
        is_packed: false,
    };
    let (mut table, mut listed, mut blocks) = (Table { starts: [u32::MAX; _], tensors: [unused; _] }, 0, 0);
    for views in tensors {
        let update = views.register(call)?;
        let Some(flat) = update.flat().filter(|flat| flat.len > 0) else {
            update.launch(call, settings)?;
            continue;
        };
        (table.starts[listed], table.tensors[listed]) = (call.blocks(blocks)?, flat);
        (listed, blocks) =
            (listed + 1, blocks + flat.len.div_ceil(SLOTS * THREADS as usize * dtype.real().lanes()));
    }
    let geometry = Geometry::new(call.blocks(blocks)?, THREADS);
    // SAFETY: the operands of each tensor are so many adjacent elements of the kernel's types, and each is in one block.
    unsafe { call.launch(MANY.get(dtype.on_device(), ()), geometry, &ManyArgs { table, settings }) }
}
