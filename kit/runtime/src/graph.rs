//! Capturing calls, and replaying them as one CUDA graph.

use crate::backend::cpu::Claim;
use crate::backend::{Executable, Step};
use crate::beside::Beside;
use crate::mailbox::Mailbox;
use crate::memory::{Access, MemoryUsage, PoolOwner, Storage, Touched, Uses};
use crate::{DType, Error, Result, Stream};
use std::collections::HashMap;
use std::fmt;
use std::mem::take;
use std::ops::Range;
use std::sync::{Arc, PoisonError, Weak};

/// What a stream collects in place of running it.
pub struct Recording {
    pub steps: Vec<Step>,
    /// What the CPU executor checks the order of.
    pub claims: Vec<Claim>,
    /// The most scratch that any one call took.
    pub scratch_bytes: usize,
    pub accumulator: Option<DType>,
    /// `None` in a plan, which takes no memory.
    pub memory: Option<GraphMemory>,
}

/// All that a graph's kernels touch.
pub struct GraphMemory {
    /// By address. A temporary that is dropped during the capture leaves its memory for the next one.
    touched: HashMap<usize, (Weak<Storage>, Touched)>,
    kept: Vec<Arc<Storage>>,
    /// Those that it touches of tensors from before the capture.
    pub outside_bytes: usize,
    pub beside: Beside,
    pub pool: PoolOwner,
    pub mailbox: Arc<Mailbox>,
}

impl GraphMemory {
    pub fn touch(&mut self, storage: &Arc<Storage>, elements: Range<usize>, access: Access) {
        self.beside.touch(storage, elements.clone(), access);
        let (_, touched) = self.touched.entry(Arc::as_ptr(storage).addr()).or_insert_with(|| {
            if !storage.is_from(&self.pool.0) {
                self.kept.push(storage.clone());
            }
            (Arc::downgrade(storage), Touched::default())
        });
        let before = touched.len();
        *touched = take(touched).with(elements, access);
        if !storage.is_from(&self.pool.0) {
            self.outside_bytes += (touched.len() - before) * storage.dtype.size();
        }
    }

    /// Whether a call so far writes any of these `elements`.
    pub fn writes(&self, storage: &Arc<Storage>, elements: Range<usize>) -> bool {
        let read = Touched::default().with(elements, Access::Read);
        self.touched
            .get(&Arc::as_ptr(storage).addr())
            .is_some_and(|(_, touched)| touched.conflicts_with(&read))
    }
}

/// Calls that were captured once, to be replayed with a single launch. See [`Stream::capture`].
pub struct Graph {
    executable: Box<dyn Executable>,
    tensors: Vec<(Arc<Storage>, Touched)>,
    claims: Vec<Claim>,
    /// The uses of the temporaries in `pool`.
    replays: Uses,
    pool: PoolOwner,
    mailbox: Arc<Mailbox>,
}

impl Stream {
    /// Captures the ops that `calls` makes on this stream, without running them.
    ///
    /// The graph keeps every tensor that they use alive. Between replays, overwrite its inputs with
    /// [`Stream::upload_into`] or any op, and read its outputs. Tensors that `calls` creates and returns
    /// are filled by each replay, and hold unspecified values before the first.
    ///
    /// ```
    /// # use warpsmith_runtime::*;
    /// let stream = Device::cpu().stream()?;
    /// let mut x = stream.zeros::<f32>([2])?;
    /// let (graph, y) = stream.capture(|| copy(&stream, &x))?;
    ///
    /// stream.upload_into(&[1.0, 2.0], &mut x)?;
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&y)?, [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Waits, events, loans and transfers of slices give [`Error::NotCapturable`]. Transfers of [`Pinned`](crate::Pinned)
    /// memory are captured.
    pub fn capture<R>(&self, calls: impl FnOnce() -> Result<R>) -> Result<(Graph, R)> {
        let (pool, mailbox) = (PoolOwner::for_graph(&self.timeline), Mailbox::new(&self.timeline));
        let (touched, kept, beside) = Default::default();
        let memory = GraphMemory { touched, kept, outside_bytes: 0, beside, pool, mailbox };
        let (recording, result) = self.record_calls("capture", Some(memory), calls)?;
        Ok((Graph::new(self, recording)?, result))
    }

    pub(crate) fn record_calls<R>(
        &self,
        op: &'static str,
        memory: Option<GraphMemory>,
        calls: impl FnOnce() -> Result<R>,
    ) -> Result<(Recording, R)> {
        /// Ends the recording on an error or a panic too.
        struct Stop<'a>(&'a Stream);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.recording.take();
            }
        }

        self.refuse_recording(op)?;
        self.recording.replace(Some(Recording {
            steps: Vec::new(),
            claims: Vec::new(),
            scratch_bytes: 0,
            accumulator: None,
            memory,
        }));
        let _stop = Stop(self);
        let result = calls()?;
        Ok((self.recording.take().expect("only this function ends a recording"), result))
    }
}

impl Graph {
    fn new(stream: &Stream, recording: Recording) -> Result<Self> {
        let GraphMemory { touched, kept, beside, pool, mailbox, .. } =
            recording.memory.expect("a capture has memory");
        drop(beside);
        let tensors =
            touched.into_values().filter_map(|(weak, touched)| Some((weak.upgrade()?, touched))).collect();
        drop(kept);
        let executable = stream.device().shared().backend.compile_graph(recording.steps)?;
        // The pool's memory was allocated in the order of the capturing stream.
        let replays = Uses::default();
        replays.add(&stream.timeline, Access::Write)?;
        stream.timeline.end_call();
        Ok(Self { executable, tensors, claims: recording.claims, replays, pool, mailbox })
    }

    /// Enqueues the captured ops on `stream`, which can be any stream of the same device.
    ///
    /// # Errors
    ///
    /// While a [`Loan`](crate::Loan) lasts of something that the graph writes, or a mutable one of something that it reads.
    /// The host's access to [`Pinned`](crate::Pinned) memory counts as a loan.
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        stream.refuse_recording("replay")?;
        stream.expect_device("replay", "graph", &self.pool.0.timeline.device)?;
        if self.mailbox.is_used() {
            stream.inbox.watch(&self.mailbox);
        }
        let _alone = stream.device().shared().enqueuing.write().unwrap_or_else(PoisonError::into_inner);
        if self.tensors.iter().any(|(storage, touched)| storage.loans.conflict_with(touched)) {
            let found = "a live loan of a tensor that it writes, or a mutable loan of one that it reads";
            return Err(Error::invalid("replay", "graph", "the loans of its tensors to have ended", found));
        }
        let timeline = &stream.timeline;
        let mut uses = self.tensors.iter().map(|(storage, touched)| (&storage.uses, touched.access()));
        let result = self.replays.add(timeline, Access::Write).and_then(|()| {
            uses.try_for_each(|(uses, access)| uses.add(timeline, access))?;
            timeline.queue.check_order(&self.claims)?;
            // SAFETY: the graph owns all that its kernels touch, and each use has just been ordered.
            unsafe { self.executable.replay(&*timeline.queue) }
        });
        timeline.end_call();
        result
    }

    /// How much memory the graph's own pool holds, for the scratch and the tensors made during its capture.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.pool.0.usage()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // This fails only with a context that is lost, and runs nothing more.
        _ = self.replays.hand_over(&self.pool.0.timeline);
        self.mailbox.close();
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({}, {} tensors)", self.pool.0.timeline.device, self.tensors.len())
    }
}
