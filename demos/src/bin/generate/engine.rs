//! Continuous batching: each step has the next token of every request that is decoding, and prompts fill the rest.

use crate::batch::{PAGE, Part, Sizes};
use crate::model::Model;
use crate::sampling::Sampling;
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::num::NonZero;
use std::time::Duration;
use warpsmith::{Float, Graph, Sampler, Stream, Tensor};

/// The share of the free memory that the cache may take. The rest is for activations.
const CACHE_SHARE: f64 = 0.8;

#[derive(Clone, Copy, clap::Args)]
pub struct Limits {
    /// The most requests that run together
    #[arg(long, value_name = "N", default_value = "256")]
    batch: NonZero<usize>,
    /// The most tokens in a step. A longer prompt is cut into chunks
    #[arg(long, value_name = "N", default_value = "2048")]
    chunk: NonZero<usize>,
    /// The most tokens in the cache [default: what the free memory holds]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
}

#[derive(Default)]
pub struct Request {
    /// The prompt, and then the new tokens.
    pub ids: Vec<u32>,
    pub prompt: usize,
    /// How many it has when it is done.
    pub end: usize,
    pub seed: u64,
    /// For each new token, if they are wanted.
    pub logits: Option<Vec<Vec<f32>>>,
    /// How many of the ids are in the cache.
    cached: usize,
    pages: Vec<usize>,
}

impl Request {
    pub fn new(ids: Vec<u32>, end: usize, seed: u64, keeps_logits: bool) -> Self {
        Self { prompt: ids.len(), ids, end, seed, logits: keeps_logits.then(Vec::new), ..Self::default() }
    }

    pub fn is_done(&self) -> bool {
        self.ids.len() >= self.end
    }

    /// The last token is never cached.
    fn pages_needed(&self) -> usize {
        if self.is_done() { 0 } else { (self.end - 1).div_ceil(PAGE) }
    }
}

/// The logits, and the tokens that were drawn from them.
type Outputs = (Tensor<f32>, Tensor<u32>);

pub struct Engine<'a, T> {
    stream: &'a Stream,
    model: &'a Model<'a, T>,
    sampling: &'a Sampling,
    limits: Limits,
    pub requests: Vec<Request>,
    /// The requests from this one on are waiting.
    admitted: usize,
    running: Vec<usize>,
    cache: Tensor<T>,
    free_pages: Vec<usize>,
    /// The pages of the longest request.
    most_pages: usize,
    /// For the steps that only decode: each graph, its input and its outputs.
    graphs: BTreeMap<Sizes, (Graph, Tensor<i64>, Outputs)>,
    /// The device's time for each step, by its tokens and sequences.
    pub times: BTreeMap<[usize; 2], Vec<Duration>>,
}

impl<'a, T: Float> Engine<'a, T> {
    pub fn new(
        stream: &'a Stream,
        model: &'a Model<T>,
        sampling: &'a Sampling,
        limits: Limits,
        requests: Vec<Request>,
    ) -> Result<Self> {
        let ([_, key_heads, size], layers) = (model.config.heads(), model.config.num_hidden_layers);
        let page_bytes = (layers * 2 * PAGE * key_heads * size * size_of::<T>()).max(1);
        stream.release_memory();
        let room = stream
            .device()
            .memory()?
            .map_or(usize::MAX, |memory| (memory.free_bytes as f64 * CACHE_SHARE) as usize / page_bytes);
        let room = limits.cache_tokens.map_or(room, |tokens| tokens / PAGE);
        for (number, request) in (1..).zip(&requests) {
            let (needed, room) = (request.pages_needed() * PAGE, room.saturating_mul(PAGE));
            ensure!(
                needed <= room,
                "request {number} needs a cache of {needed} tokens, and there is room for {room}: see --tokens and --cache-tokens"
            );
        }
        let pages = room.min(requests.iter().map(Request::pages_needed).sum());
        let (cache, free_pages) =
            (stream.empty([layers, 2, pages, PAGE, key_heads, size])?, (0..pages).rev().collect());
        let most_pages = requests.iter().map(Request::pages_needed).max().unwrap_or(0);
        let (admitted, running, graphs, times) = Default::default();
        Ok(Self {
            stream,
            model,
            sampling,
            limits,
            requests,
            admitted,
            running,
            cache,
            free_pages,
            most_pages,
            graphs,
            times,
        })
    }

    /// Runs one step, unless all requests are done.
    pub fn step(&mut self) -> Result<bool> {
        self.admit();
        // Requests run in the order in which they came, so those that are decoding are ahead of the prompts.
        let mut room = self.limits.chunk.get();
        let shares = Vec::from_iter(self.running.iter().map_while(|&index| {
            let count = room.min(self.requests[index].ids.len() - self.requests[index].cached);
            room -= count;
            (count > 0).then_some((index, count))
        }));
        if shares.is_empty() {
            return Ok(false);
        }
        let (tokens, logits) = self.run(&shares)?;
        for (row, (index, count)) in shares.into_iter().enumerate() {
            let (request, words) = (&mut self.requests[index], self.model.config.vocab_size.get());
            request.cached += count;
            if request.cached == request.ids.len() {
                request.ids.push(tokens[row]);
                request.logits.iter_mut().for_each(|all| all.push(logits[row * words..][..words].into()));
                if self.sampling.stops.contains(&tokens[row]) {
                    request.end = request.ids.len();
                }
            }
            if request.is_done() {
                self.free_pages.append(&mut request.pages);
            }
        }
        self.running.retain(|&index| !self.requests[index].is_done());
        Ok(true)
    }

    /// A request gets all the pages that it can need, so none ever has to give way.
    fn admit(&mut self) {
        while let Some(request) =
            self.requests.get_mut(self.admitted).filter(|_| self.running.len() < self.limits.batch.get())
        {
            let Some(left) = self.free_pages.len().checked_sub(request.pages_needed()) else { return };
            request.pages = self.free_pages.split_off(left);
            self.running.extend((!request.is_done()).then_some(self.admitted));
            self.admitted += 1;
        }
    }

    /// The next token after so many more of each of these requests, and the logits if they are wanted.
    fn run(&mut self, shares: &[(usize, usize)]) -> Result<(Vec<u32>, Vec<f32>)> {
        let Self { stream, model, sampling, .. } = *self;
        let parts = Vec::from_iter(shares.iter().map(|&(index, count)| {
            let Request { ids, cached, pages, seed, .. } = &self.requests[index];
            Part { ids: &ids[*cached..][..count], start: *cached, pages, seed: *seed }
        }));
        let (tokens, sequences) = (shares.iter().map(|(_, count)| count).sum(), shares.len());
        // Padded, a few graphs serve all steps that only decode.
        let padded = |count: usize| {
            if tokens == sequences {
                count.next_power_of_two().min(count.next_multiple_of(16))
            } else {
                count
            }
        };
        let sizes = Sizes { tokens: padded(tokens), sequences: padded(sequences), pages: self.most_pages };
        let contents = sizes.encode(&parts);
        let mut forward = |input: &Tensor<i64>| {
            let batch = sizes.decode(input)?;
            let logits = model.forward(stream, &batch, &mut self.cache)?;
            let tokens = sampling.apply(Sampler::new(batch.seeds, batch.lengths)).forward(stream, &logits)?;
            Ok((logits, tokens))
        };

        let (start, once);
        let (logits, drawn) = if tokens == sequences {
            let (graph, input, outputs) = match self.graphs.entry(sizes) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let input = stream.empty([contents.len()])?;
                    stream.plan(|| forward(&input))?.preload()?;
                    let (graph, outputs) = stream.capture(|| forward(&input))?;
                    new.insert((graph, input, outputs))
                }
            };
            stream.upload_into(&contents, input)?;
            start = stream.record_event()?;
            graph.replay(stream)?;
            &*outputs
        } else {
            let input = stream.upload(&contents, [contents.len()])?;
            // The driver's compiler is then no part of the step's time.
            if self.times.is_empty() {
                stream.plan(|| forward(&input))?.preload()?;
            }
            start = stream.record_event()?;
            once = forward(&input)?;
            &once
        };
        let (end, drawn) = (stream.record_event()?, stream.download(drawn)?);
        self.times.entry([tokens, sequences]).or_default().push(end.elapsed_since(&start)?);
        // A row with nothing to draw gives the token 0.
        for row in (0..sequences).filter(|&row| drawn[row] == 0) {
            let first = stream.download(logits.select(0, row)?.slice(0, ..1)?)?[0];
            ensure!(
                first.is_finite(),
                "the logits of request {} are not finite in {}",
                shares[row].0 + 1,
                T::DTYPE
            );
        }
        let keeps_logits = shares.iter().any(|&(index, _)| self.requests[index].logits.is_some());
        Ok((drawn, if keeps_logits { stream.download(logits)? } else { Vec::new() }))
    }
}
