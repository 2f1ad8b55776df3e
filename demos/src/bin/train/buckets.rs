//! The gradients, which the ranks add up in buckets while the backward pass goes on.
//!
//! That pass finishes the blocks' matrices from the last one back, so a bucket is a range of one tensor. The vectors are small, and
//! go last, with the tables.

use crate::layers::Gradients;
use crate::parameters::{Layout, Parameters};
use crate::ranks::Ranks;
use std::ops::Range;
use warpsmith::{Result, Stream, Tensor};

pub struct Buckets<'a> {
    stream: &'a Stream,
    ranks: &'a Ranks,
    layout: &'a Layout<'a>,
    tables: &'a mut Tensor<f32>,
    /// The rest of the layout. It lasts for one step, in the memory that the head's logits have left.
    layers: Tensor<f32>,
    /// The fewest elements that are worth a collective.
    least_len: usize,
    /// The matrices before this place in `layers` are yet to be sent.
    unsent: usize,
}

impl<'a> Buckets<'a> {
    pub fn new(
        stream: &'a Stream,
        ranks: &'a Ranks,
        layout: &'a Layout,
        tables: &'a mut Tensor<f32>,
        least_bytes: usize,
    ) -> Result<Self> {
        Ok(Self {
            stream,
            ranks,
            layout,
            tables,
            layers: stream.empty([layout.blocks.len() + layout.vectors.len()])?,
            least_len: least_bytes / size_of::<f32>(),
            unsent: layout.blocks.len(),
        })
    }

    pub fn views(&mut self) -> Result<Parameters<Gradients<'_>>> {
        let (blocks, vectors) = self.layers.view_mut().split_at(0, self.layout.blocks.len())?;
        self.layout.views_mut([self.tables.view_mut(), blocks, vectors])
    }

    /// The gradients of this `block`, and of all after it, are final.
    pub fn finish_block(&mut self, block: usize) -> Result<()> {
        let ready = self.layout.blocks.len() / self.layout.config.layers * block..self.unsent;
        if ready.len() < self.least_len {
            return Ok(());
        }
        self.unsent = ready.start;
        self.send(ready)
    }

    /// All are. It returns those that follow the tables in the layout.
    pub fn finish(mut self) -> Result<Tensor<f32>> {
        self.send(0..self.unsent)?;
        self.ranks.sum(self.stream, self.tables.view_mut())?;
        self.send(self.layout.blocks.len()..self.layers.len())?;
        Ok(self.layers)
    }

    fn send(&mut self, bucket: Range<usize>) -> Result<()> {
        self.ranks.sum(self.stream, self.layers.view_mut().slice(0, bucket)?)
    }
}
