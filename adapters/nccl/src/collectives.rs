//! The calls on tensors: their checks, and dense stand-ins for other layouts.

use crate::transfer::{Buffer, Transfer};
use crate::{Communicator, Reduce};
use warpsmith::kit::{Call, Dims, Operand, RawView, allocating};
use warpsmith::{DType, Element, Error, Input, Result, Stream, Tensor, View, ViewMut};

const ALL_REDUCE: &str = "all_reduce";
const REDUCE_SCATTER: &str = "reduce_scatter";
const ALL_GATHER: &str = "all_gather";

impl Communicator {
    /// The ranks' `x`, combined element by element. All get the same bits.
    pub fn all_reduce<'a, T: Element>(
        &self,
        stream: &Stream,
        reduce: Reduce,
        x: impl Into<View<'a, T>>,
    ) -> Result<Tensor<T>> {
        let x = x.into();
        allocating(stream, ALL_REDUCE, x.shape(), |y| self.all_reduce_into(stream, reduce, x, y))
    }

    /// Writes that into `y`.
    pub fn all_reduce_into<'a, T: Element>(
        &self,
        stream: &Stream,
        reduce: Reduce,
        x: impl Into<Input<'a, T>>,
        y: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run(stream, ALL_REDUCE, |call| {
            let y = call.output("y", y.into())?;
            let x = call.input_or("x", x.into().raw(), &y)?;
            call.expect_shape(&y, &x.shape())?;
            Ok(Transfer::AllReduce(
                self.reduction(call, reduce, &x)?,
                readable(call, &x)?,
                writable(call, &y)?,
            ))
        })
    }

    /// This rank's part of what [`all_reduce`](Self::all_reduce) gives. The ranks divide the first axis equally, in their order.
    pub fn reduce_scatter<'a, T: Element>(
        &self,
        stream: &Stream,
        reduce: Reduce,
        x: impl Into<View<'a, T>>,
    ) -> Result<Tensor<T>> {
        let x = x.into();
        allocating(stream, REDUCE_SCATTER, &self.scattered(x.shape())?, |y| {
            self.reduce_scatter_into(stream, reduce, x, y)
        })
    }

    /// Writes that into `y`.
    pub fn reduce_scatter_into<'a, T: Element>(
        &self,
        stream: &Stream,
        reduce: Reduce,
        x: impl Into<View<'a, T>>,
        y: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run(stream, REDUCE_SCATTER, |call| {
            let (x, y) = (call.input("x", x.into())?, call.output("y", y.into())?);
            call.expect_shape(&y, &self.scattered(&x.shape())?)?;
            Ok(Transfer::ReduceScatter(
                self.reduction(call, reduce, &x)?,
                readable(call, &x)?,
                writable(call, &y)?,
            ))
        })
    }

    /// The ranks' `x`, joined along the first axis in their order. One of shape `[]` counts as `[1]`.
    pub fn all_gather<'a, T: Element>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
    ) -> Result<Tensor<T>> {
        let x = x.into();
        allocating(stream, ALL_GATHER, &self.gathered(x.shape()), |y| self.all_gather_into(stream, x, y))
    }

    /// Writes that into `y`.
    pub fn all_gather_into<'a, T: Element>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        y: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run(stream, ALL_GATHER, |call| {
            let (x, y) = (call.input("x", x.into())?, call.output("y", y.into())?);
            call.expect_shape(&y, &self.gathered(&x.shape()))?;
            Ok(Transfer::AllGather(readable(call, &x)?, writable(call, &y)?))
        })
    }

    /// Gives every rank's `x` the contents of that of `root`.
    pub fn broadcast<'a, T: Element>(
        &self,
        stream: &Stream,
        root: usize,
        x: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run(stream, "broadcast", |call| {
            let (x, root) = (call.output("x", x.into())?, self.known_rank(call, "root", root)?);
            let buffer = if root == self.rank() { readable(call, &x)? } else { writable(call, &x)? };
            Ok(Transfer::Broadcast { root, buffer })
        })
    }

    /// Sends `x` to another rank. The stream may wait until that receives it, so two ranks that send to each other need
    /// [`send_receive_into`](Self::send_receive_into).
    pub fn send<'a, T: Element>(&self, stream: &Stream, x: impl Into<View<'a, T>>, to: usize) -> Result<()> {
        self.exchange(stream, "send", Some((x.into().raw(), to)), None)
    }

    /// The next tensor that another rank sends to this one, which has this `shape`.
    pub fn receive<T: Element>(
        &self,
        stream: &Stream,
        from: usize,
        shape: impl AsRef<[usize]>,
    ) -> Result<Tensor<T>> {
        allocating(stream, "receive", shape.as_ref(), |y| self.receive_into(stream, from, y))
    }

    /// Writes that into `y`.
    pub fn receive_into<'a, T: Element>(
        &self,
        stream: &Stream,
        from: usize,
        y: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.exchange(stream, "receive", None, Some((y.into().raw(), from)))
    }

    /// Sends `x` and receives `y` at once, as the ranks of a ring do.
    pub fn send_receive_into<'a, T: Element>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        to: usize,
        from: usize,
        y: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.exchange(stream, "send_receive", Some((x.into().raw(), to)), Some((y.into().raw(), from)))
    }

    fn exchange(
        &self,
        stream: &Stream,
        op: &'static str,
        x: Option<(RawView, usize)>,
        y: Option<(RawView, usize)>,
    ) -> Result<()> {
        self.run(stream, op, |call| {
            let (mut sent, mut received) = (None, None);
            if let Some((x, to)) = x {
                let x = call.input("x", x)?;
                sent = Some((readable(call, &x)?, self.known_rank(call, "to", to)?));
            }
            if let Some((y, from)) = y {
                let y = call.output("y", y)?;
                received = Some((writable(call, &y)?, self.known_rank(call, "from", from)?));
            }
            let own = |side: Option<(Buffer, usize)>| {
                side.filter(|side| side.1 == self.rank()).map(|side| side.0.len)
            };
            if own(sent) != own(received) {
                let name = if own(sent).is_some() { "to" } else { "from" };
                return Err(call.invalid(
                    name,
                    "another rank, unless the call receives just what it sends",
                    self.rank(),
                ));
            }
            Ok(Transfer::Exchange { sent, received })
        })
    }

    fn run(
        &self,
        stream: &Stream,
        op: &'static str,
        transfer: impl FnOnce(&mut Call) -> Result<Transfer>,
    ) -> Result<()> {
        if *stream.device() != self.device {
            return Err(Error::invalid(
                op,
                "stream",
                format!("one of the communicator's device, {}", self.device),
                stream.device(),
            ));
        }
        stream.call(op, |call| {
            let transfer = transfer(call)?;
            // SAFETY: each caller has checked the shapes, and made its buffers with `readable` and `writable`.
            unsafe { self.enqueue(call, transfer) };
            Ok(())
        })
    }

    fn reduction(&self, call: &Call, reduce: Reduce, x: &Operand) -> Result<Reduce> {
        match (x.dtype, reduce) {
            // NCCL's mean over one rank has lost its last elements in some releases.
            (DType::F16 | DType::Bf16 | DType::F32 | DType::F64, _) => {
                Ok(if self.size() == 1 { Reduce::Sum } else { reduce })
            }
            (_, Reduce::Mean) => Err(call.invalid(x.name, "f16, bf16, f32 or f64, for a mean", x.dtype)),
            (DType::U8 | DType::U32 | DType::I32 | DType::I64, _) => Ok(reduce),
            _ => Err(call.invalid(x.name, "integers, or floats of 16 bits or more", x.dtype)),
        }
    }

    fn known_rank(&self, call: &Call, name: &'static str, rank: usize) -> Result<usize> {
        if rank < self.size() {
            Ok(rank)
        } else {
            Err(call.invalid(name, format!("a rank below {}", self.size()), rank))
        }
    }

    fn scattered(&self, shape: &[usize]) -> Result<Dims> {
        match shape {
            [rows, rest @ ..] if rows.is_multiple_of(self.size()) => {
                Ok([rows / self.size()].iter().chain(rest).copied().collect())
            }
            _ => {
                let expected = format!("a first axis that {} ranks divide", self.size());
                Err(Error::invalid(REDUCE_SCATTER, "x", expected, format!("shape {shape:?}")))
            }
        }
    }

    fn gathered(&self, shape: &[usize]) -> Dims {
        let (rows, rest) = shape.split_first().unwrap_or((&1, &[]));
        [rows.saturating_mul(self.size())].iter().chain(rest).copied().collect()
    }
}

fn readable(call: &mut Call, x: &Operand) -> Result<Buffer> {
    Ok(Buffer::of(&if x.is_dense() { *x } else { call.dense_copy(x)? }))
}

fn writable(call: &mut Call, y: &Operand) -> Result<Buffer> {
    Ok(Buffer::of(&if y.is_dense() { *y } else { call.staged(y, false)? }))
}
