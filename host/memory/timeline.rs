//! Keeps streams from racing. Memory remembers which streams use it, and an event is inserted only where a
//! use on one stream conflicts with an earlier one on another.

use crate::backend::Queue;
use crate::{Device, Result, lock};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

/// A stream's queue with its calls numbered. It outlives the stream while memory refers to it.
pub struct Timeline {
    pub device: Device,
    pub queue: Box<dyn Queue>,
    /// Calls that are wholly enqueued.
    calls: AtomicU64,
    /// How many calls of other timelines this one is known to come after.
    follows: Mutex<Vec<(Weak<Timeline>, u64)>>,
    closed: AtomicBool,
}

impl Timeline {
    pub fn new(device: &Device, queue: Box<dyn Queue>) -> Arc<Self> {
        let device = device.clone();
        Arc::new(Self { device, queue, calls: 0.into(), follows: Mutex::default(), closed: false.into() })
    }

    /// The number of the call being enqueued.
    fn current_call(&self) -> u64 {
        self.calls.load(Ordering::Relaxed) + 1
    }

    /// Only the stream's own thread ends calls.
    pub fn end_call(&self) {
        self.calls.store(self.current_call(), Ordering::Release);
    }

    /// No more calls will come.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }

    fn is_finished(&self) -> bool {
        self.closed.load(Ordering::Acquire) && self.queue.is_idle()
    }

    /// Holds later work back until `other` is past `call`.
    fn follow(&self, other: &Arc<Self>, call: u64) -> Result<()> {
        let mut follows = lock(&self.follows);
        let is_other = |timeline: &Weak<Self>| timeline.as_ptr() == Arc::as_ptr(other);
        if call == 0 || follows.iter().any(|(timeline, calls)| is_other(timeline) && *calls >= call) {
            return Ok(());
        }
        // Read first: the event may miss a call that another thread is enqueuing, on a disjoint part of a
        // split view, and a later use must then wait again.
        let calls = other.calls.load(Ordering::Acquire);
        self.queue.wait_for(&*other.queue.mark(false)?)?;
        follows.retain(|(timeline, _)| timeline.strong_count() > 0 && !is_other(timeline));
        follows.push((Arc::downgrade(other), calls));
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
}

/// The last calls of one timeline that touched and that wrote some memory. 0 is never.
struct Use {
    timeline: Arc<Timeline>,
    touched: u64,
    wrote: u64,
}

/// Who has used some memory.
#[derive(Default)]
pub struct Uses(Mutex<Vec<Use>>);

impl Uses {
    /// Orders the call that `timeline` is enqueuing after each use that conflicts with it, and notes it.
    pub fn add(&self, timeline: &Arc<Timeline>, access: Access) -> Result<()> {
        let mut uses = lock(&self.0);
        follow_conflicts(&uses, timeline, access)?;
        let index =
            uses.iter().position(|other| Arc::ptr_eq(&other.timeline, timeline)).unwrap_or_else(|| {
                uses.retain(|other| !other.timeline.is_finished());
                uses.push(Use { timeline: timeline.clone(), touched: 0, wrote: 0 });
                uses.len() - 1
            });
        let own = &mut uses[index];
        own.touched = timeline.current_call();
        if access == Access::Write {
            own.wrote = own.touched;
        }
        Ok(())
    }

    /// Orders later work on `timeline` after every use, so that it can reuse the memory.
    pub fn hand_over(&self, timeline: &Arc<Timeline>) -> Result<()> {
        follow_conflicts(&lock(&self.0), timeline, Access::Write)
    }
}

fn follow_conflicts(uses: &[Use], timeline: &Arc<Timeline>, access: Access) -> Result<()> {
    uses.iter().filter(|other| !Arc::ptr_eq(&other.timeline, timeline)).try_for_each(|other| {
        timeline.follow(&other.timeline, if access == Access::Write { other.touched } else { other.wrote })
    })
}
