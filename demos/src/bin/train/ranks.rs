//! The processes that train one model together, each on its slice of every batch. A process that is alone needs no NCCL.

use anyhow::bail;
use serde_json::Value;
use std::fmt::Display;
use std::ops::Range;
use warpsmith::{Device, InPlace, Result, Stream, Tensor, ViewMut};
use warpsmith_nccl::{Communicator, Reduce, World};

pub struct Ranks {
    pub rank: usize,
    pub size: usize,
    communicator: Option<Communicator>,
}

impl Ranks {
    pub fn join(device: &Device, world: &World) -> Result<Self> {
        let communicator = (world.size() > 1).then(|| Communicator::new(device, world)).transpose()?;
        Ok(Self { rank: world.rank(), size: world.size(), communicator })
    }

    /// Whether this is the one that saves and prints.
    pub fn is_first(&self) -> bool {
        self.rank == 0
    }

    /// This rank's sequences in a `batch` of all ranks. A resumed run may leave some fewer than others, or none.
    pub fn slice(&self, batch: usize) -> Range<usize> {
        let start = |rank: usize| rank * (batch / self.size) + rank.min(batch % self.size);
        start(self.rank)..start(self.rank + 1)
    }

    /// Replaces `x` by its sum over the ranks, beside the calls that follow.
    pub fn sum(&self, stream: &Stream, x: ViewMut<f32>) -> Result<()> {
        let Some(ranks) = &self.communicator else { return Ok(()) };
        stream.beside(|| ranks.all_reduce_into(stream, Reduce::Sum, InPlace, x))
    }

    /// Gives `x` the first rank's values.
    pub fn follow_first(&self, stream: &Stream, x: &mut Tensor<f32>) -> Result<()> {
        self.communicator.as_ref().map_or(Ok(()), |ranks| ranks.broadcast(stream, 0, x))
    }

    /// Waits for the stream, and fails if a rank has.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        self.communicator.as_ref().map_or(Ok(()), |ranks| ranks.synchronize(stream))
    }

    /// Waits until all have come here.
    pub fn meet(&self) -> anyhow::Result<()> {
        self.expect_same(&Value::Null)
    }

    /// Likewise, and fails unless all have the same `facts`, by name.
    pub fn expect_same(&self, facts: &Value) -> anyhow::Result<()> {
        let Some(ranks) = &self.communicator else { return Ok(()) };
        let all = ranks.share(&serde_json::to_vec(facts)?)?;
        let all: Vec<Value> =
            all.iter().map(|facts| serde_json::from_slice(facts)).collect::<Result<_, _>>()?;
        for (name, first) in all[0].as_object().into_iter().flatten() {
            if let Some(rank) = all.iter().position(|facts| facts[name] != *first) {
                bail!(
                    "the ranks differ in `{name}`: rank 0 has {first}, and rank {rank} has {}",
                    all[rank][name]
                );
            }
        }
        Ok(())
    }

    /// Ends the others too.
    pub fn abort(&self, reason: impl Display) {
        self.communicator.iter().for_each(|ranks| ranks.abort(&reason));
    }
}
