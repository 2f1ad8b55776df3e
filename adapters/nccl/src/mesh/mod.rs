//! The ranks' own connections: TCP from each to rank 0, which relays. NCCL has no way to find the ranks, and does not notice
//! when one on the same machine dies.

mod link;
mod meeting;
mod state;

pub use state::State;

use crate::{Failure, World};
use link::{Frame, Kind, Link};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

/// Each keeps its messages in order.
#[derive(Clone, Copy)]
pub enum Channel {
    Host,
    Tensors,
}

pub struct Mesh {
    state: Arc<State>,
    links: Vec<Link>,
}

impl Mesh {
    /// Rank 0 returns when all have come, and the others when they have reached it.
    pub fn join(world: &World) -> Result<Self, Failure> {
        let (state, mut outboxes) = State::new(world);
        let mut mesh = Self { state: state.into(), links: Vec::new() };
        let Self { state, links } = &mut mesh;
        let met = meeting::meet(world, state, |peer, socket| {
            let outbox = outboxes.remove(&peer).expect("each rank is met once");
            Link::start(state, peer, socket, outbox).map(|link| links.push(link))
        });
        met.map_err(|failure| state.fail(&failure))?;
        Ok(mesh)
    }

    pub fn rank(&self) -> usize {
        self.state.rank
    }

    pub fn size(&self) -> usize {
        self.state.size
    }

    pub fn state(&self) -> &Arc<State> {
        &self.state
    }

    pub fn send(&self, channel: Channel, to: usize, bytes: Vec<u8>) {
        self.state.route(Frame { kind: Kind::Message(channel), from: self.rank(), to, bytes });
    }

    pub fn receive(&self, channel: Channel, from: usize) -> Result<Vec<u8>, Failure> {
        self.state.next_message(channel, from)
    }

    /// Every rank's `bytes`.
    pub fn gather(&self, channel: Channel, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Failure> {
        (0..self.size()).for_each(|to| self.send(channel, to, bytes.to_vec()));
        (0..self.size()).map(|from| self.receive(channel, from)).collect()
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        if thread::panicking() {
            self.state.fail_here("it panicked");
        }
        self.state.announce(Kind::Left, self.rank(), "");
        // Rank 0 relays until the others have left. They stay until it has read their last words, which closing could lose.
        let start = Instant::now();
        while self.links.iter().any(Link::is_open) && start.elapsed() < self.state.patience() {
            thread::sleep(Duration::from_millis(1));
        }
        self.state.route(Frame::bare(Kind::Left, self.rank()));
    }
}
