//! How kernels report an id out of range: they write it to host memory, which the next wait reads for free.

use crate::backend::MappedWords;
use crate::memory::Timeline;
use crate::{Error, Result, lock};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

/// More than all ops have operands of ids.
const SLOTS: usize = 32;

/// A slot for each operand of each op: the id, then the limit. Empty tables are refused at the call, so id 0 means no fault.
pub struct Mailbox {
    timeline: Arc<Timeline>,
    memory: OnceLock<Box<dyn MappedWords>>,
    owners: Mutex<Vec<[&'static str; 2]>>,
    closed: AtomicBool,
}

impl Mailbox {
    /// Every kernel that writes here must be ordered before the end of `timeline` when this is dropped.
    pub fn new(timeline: &Arc<Timeline>) -> Arc<Self> {
        Arc::new(Self {
            timeline: timeline.clone(),
            memory: OnceLock::new(),
            owners: Mutex::default(),
            closed: false.into(),
        })
    }

    /// No more kernels that write here will be enqueued.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }

    pub fn slot(&self, op: &'static str, operand: &'static str) -> Result<&[AtomicI64]> {
        let mut owners = lock(&self.owners);
        let memory = match self.memory.get() {
            Some(memory) => memory,
            None => {
                let memory = self.timeline.device.shared().backend.mapped_words(2 * SLOTS)?;
                self.memory.get_or_init(|| memory)
            }
        };
        let index = owners.iter().position(|&other| other == [op, operand]).unwrap_or_else(|| {
            owners.push([op, operand]);
            owners.len() - 1
        });
        Ok(&memory.words()[2 * index..][..2])
    }

    pub fn is_used(&self) -> bool {
        self.memory.get().is_some()
    }

    /// Empties every slot, and returns the first fault among them.
    fn collect(&self) -> Result<()> {
        let Some(memory) = self.memory.get() else { return Ok(()) };
        let mut result = Ok(());
        for (&[op, operand], slot) in lock(&self.owners).iter().zip(memory.words().chunks(2)) {
            if slot[0].load(Ordering::Acquire) != 0 {
                let (limit, id) =
                    (slot[1].load(Ordering::Acquire) as usize, slot[0].swap(0, Ordering::AcqRel));
                result = result.and(Err(Error::IdOutOfRange { op, operand, id, limit }));
            }
        }
        result
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if self.is_used() {
            _ = self.timeline.queue.synchronize();
        }
    }
}

/// The mailboxes that a stream's waits read: its own, and those of the graphs that it has replayed.
#[derive(Default)]
pub struct Inbox(Mutex<Vec<Arc<Mailbox>>>);

impl Inbox {
    pub fn watch(&self, mailbox: &Arc<Mailbox>) {
        let mut mailboxes = lock(&self.0);
        if !mailboxes.iter().any(|other| Arc::ptr_eq(other, mailbox)) {
            mailboxes.push(mailbox.clone());
        }
    }

    pub fn collect(&self) -> Result<()> {
        lock(&self.0).iter().map(|mailbox| mailbox.collect()).fold(Ok(()), Result::and)
    }

    /// Forgets the mailboxes of graphs that are gone. The stream is idle, so they get no more mail.
    pub fn prune(&self) {
        lock(&self.0).retain(|mailbox| !mailbox.closed.load(Ordering::Acquire));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    #[test]
    fn a_graph_s_mailbox_goes_with_it_however_many_streams_watch() -> Result<()> {
        let streams = [Device::cpu().stream()?, Device::cpu().stream()?];
        let (graph, ()) =
            streams[0].capture(|| streams[0].call("op", |call| call.id_mailbox("ids").map(drop)))?;
        streams.iter().try_for_each(|stream| graph.replay(stream))?;
        drop(graph);
        for stream in &streams {
            assert_eq!(lock(&stream.inbox.0).len(), 2);
            stream.synchronize()?;
            assert_eq!(lock(&stream.inbox.0).len(), 1);
        }
        Ok(())
    }
}
