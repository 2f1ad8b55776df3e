//! The gradients, which the ranks add up in buckets while the backward pass goes on.
//!
//! That pass finishes the matrices from the last one back, so a bucket is a range of the flat tensor. The vectors are small, and
//! go last.

use crate::layers::Gradients;
use crate::parameters::{Layout, Parameters};
use crate::ranks::Ranks;
use std::ops::Range;
use warpsmith::{Result, Stream, Tensor};

pub struct Buckets<'a> {
    stream: &'a Stream,
    ranks: &'a Ranks,
    layout: &'a Layout<'a>,
    flat: &'a mut Tensor<f32>,
    /// The fewest elements that are worth a collective.
    least_len: usize,
    /// The matrices before this place are yet to be sent.
    unsent: usize,
}

impl<'a> Buckets<'a> {
    pub fn new(
        stream: &'a Stream,
        ranks: &'a Ranks,
        layout: &'a Layout,
        flat: &'a mut Tensor<f32>,
        least_bytes: usize,
    ) -> Self {
        Self {
            stream,
            ranks,
            layout,
            flat,
            least_len: least_bytes / size_of::<f32>(),
            unsent: layout.matrices.end,
        }
    }

    pub fn views(&mut self) -> Result<Parameters<Gradients<'_>>> {
        self.layout.views_mut(self.flat)
    }

    /// The gradients of this `block`, and of all after it, are final.
    pub fn finish_block(&mut self, block: usize) -> Result<()> {
        let ready = self.layout.start_of_block(block)..self.unsent;
        if ready.len() < self.least_len {
            return Ok(());
        }
        self.unsent = ready.start;
        self.send(ready)
    }

    /// All are.
    pub fn finish(mut self) -> Result<()> {
        self.send(self.layout.matrices.start..self.unsent)?;
        self.send(self.layout.vectors.clone())
    }

    fn send(&mut self, bucket: Range<usize>) -> Result<()> {
        self.ranks.sum(self.stream, self.flat.view_mut().slice(0, bucket)?)
    }
}
