//! What a rank knows of the others, and where their frames go.

use super::Channel;
use super::link::{Frame, Kind, Outbox};
use crate::{Failure, World, lock};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::mpsc::{self, Sender};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// How long a rank that has failed waits for its news to get through.
const LAST_WORDS: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(20);

pub struct State {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub timeout: Duration,
    /// By the rank at the link's other end.
    outboxes: BTreeMap<usize, Sender<Option<Frame>>>,
    news: Mutex<News>,
    changed: Condvar,
}

#[derive(Default)]
struct News {
    /// By channel and sender.
    messages: BTreeMap<(usize, usize), VecDeque<Vec<u8>>>,
    left: BTreeSet<usize>,
    /// The first one, which is final.
    failure: Option<Failure>,
}

impl State {
    /// With the far end of each link's outbox.
    pub(super) fn new(world: &World) -> (Self, BTreeMap<usize, Outbox>) {
        let (rank, size, timeout) = (world.rank(), world.size(), world.timeout);
        let ends = |peer| {
            let (sender, receiver) = mpsc::channel();
            ((peer, sender), (peer, receiver))
        };
        let (outboxes, receivers) = if rank == 0 { 1..size } else { 0..1 }.map(ends).unzip();
        (Self { rank, size, timeout, outboxes, news: Mutex::default(), changed: Condvar::new() }, receivers)
    }

    pub fn check(&self) -> Result<(), Failure> {
        lock(&self.news).failure.clone().map_or(Ok(()), Err)
    }

    /// Tells all ranks, and returns the first failure that this one has met.
    pub fn fail(&self, failure: &str) -> Failure {
        let mut news = lock(&self.news);
        if news.failure.is_none() {
            self.announce(Kind::Failed, self.rank, failure);
            self.changed.notify_all();
        }
        news.failure.get_or_insert_with(|| failure.into()).clone()
    }

    /// The same, for a failure of this rank's own.
    pub fn fail_here(&self, reason: &str) -> Failure {
        self.fail(&format!("rank {} has failed: {reason}", self.rank))
    }

    /// Waits for work that may need every rank. One that has left may have done its part.
    pub fn poll(&self, mut is_done: impl FnMut() -> Result<bool, Failure>) -> Result<(), Failure> {
        let mut waiting_since = None;
        while !is_done().map_err(|reason| self.fail_here(&reason))? {
            self.check()?;
            let left = lock(&self.news).left.first().copied();
            if let Some(rank) = left
                && waiting_since.get_or_insert_with(Instant::now).elapsed() > self.timeout
            {
                return Err(self.fail(&format!(
                    "rank {rank} has left, and the work did not end within {:?}",
                    self.timeout
                )));
            }
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// How long to wait for the other ranks to leave.
    pub(super) fn patience(&self) -> Duration {
        if self.check().is_ok() { self.timeout } else { LAST_WORDS }
    }

    pub(super) fn has_left(&self, rank: usize) -> bool {
        lock(&self.news).left.contains(&rank)
    }

    pub(super) fn next_message(&self, channel: Channel, from: usize) -> Result<Vec<u8>, Failure> {
        let mut news = lock(&self.news);
        loop {
            if let Some(bytes) = news.messages.entry((channel as usize, from)).or_default().pop_front() {
                return Ok(bytes);
            }
            if news.failure.is_some() || news.left.contains(&from) {
                drop(news);
                return Err(
                    self.fail(&format!("rank {from} has left, while rank {} waited for it", self.rank))
                );
            }
            news = self.changed.wait(news).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Takes a frame in, or passes it on.
    pub(super) fn route(&self, frame: Frame) {
        match frame.kind {
            Kind::Beat => {}
            Kind::Message(channel) if frame.to == self.rank => {
                lock(&self.news)
                    .messages
                    .entry((channel as usize, frame.from))
                    .or_default()
                    .push_back(frame.bytes);
            }
            Kind::Message(_) => self.post(if self.rank == 0 { frame.to } else { 0 }, Some(frame)),
            Kind::Failed => drop(self.fail(&String::from_utf8_lossy(&frame.bytes))),
            Kind::Left => {
                lock(&self.news).left.insert(frame.from);
                if self.rank == 0 {
                    self.announce(Kind::Left, frame.from, "");
                    self.post(frame.from, None);
                }
            }
        }
        self.changed.notify_all();
    }

    /// Sends news of the rank `from` on every link.
    pub(super) fn announce(&self, kind: Kind, from: usize, text: &str) {
        self.outboxes
            .keys()
            .for_each(|&to| self.post(to, Some(Frame { kind, from, to, bytes: text.into() })));
    }

    /// `None` closes the link. One that is closed drops the frame.
    pub(super) fn post(&self, peer: usize, frame: Option<Frame>) {
        _ = self.outboxes.get(&peer).map(|outbox| outbox.send(frame));
    }
}
