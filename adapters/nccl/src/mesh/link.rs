//! One connection: a thread that writes frames, or a beat when there is none, and one that reads them.

use super::{Channel, State};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Well inside the shortest timeout.
const BEAT: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Kind {
    Message(Channel),
    Beat,
    Left,
    Failed,
}

/// On the wire it is four little-endian `u64`s, the last being the length, and then the bytes.
pub struct Frame {
    pub kind: Kind,
    pub from: usize,
    pub to: usize,
    pub bytes: Vec<u8>,
}

/// `None` closes the link.
pub type Outbox = Receiver<Option<Frame>>;

impl Frame {
    pub fn bare(kind: Kind, from: usize) -> Self {
        Self { kind, from, to: 0, bytes: Vec::new() }
    }

    pub fn write(&self, mut socket: &TcpStream) -> io::Result<()> {
        let kind = match self.kind {
            Kind::Message(channel) => channel as usize,
            Kind::Beat => 2,
            Kind::Left => 3,
            Kind::Failed => 4,
        };
        let header = [kind, self.from, self.to, self.bytes.len()].map(|word| (word as u64).to_le_bytes());
        socket.write_all(&[header.as_flattened(), &self.bytes].concat())
    }

    fn read(mut socket: &TcpStream) -> io::Result<Self> {
        const KINDS: [Kind; 5] = [
            Kind::Message(Channel::Host),
            Kind::Message(Channel::Tensors),
            Kind::Beat,
            Kind::Left,
            Kind::Failed,
        ];
        let ([kind, from, to, len], mut bytes) = (read_words(socket)?, Vec::new());
        let kind = *KINDS.get(kind).ok_or_else(|| io::Error::other("it speaks another protocol"))?;
        match (&mut socket).take(len as u64).read_to_end(&mut bytes)? == len {
            true => Ok(Self { kind, from, to, bytes }),
            false => Err(ErrorKind::UnexpectedEof.into()),
        }
    }
}

pub fn read_words<const N: usize>(mut socket: &TcpStream) -> io::Result<[usize; N]> {
    let mut words = [[0; 8]; N];
    socket.read_exact(words.as_flattened_mut())?;
    Ok(words.map(|word| u64::from_le_bytes(word) as usize))
}

pub struct Link {
    socket: Arc<TcpStream>,
    reader: JoinHandle<()>,
}

impl Link {
    pub fn start(state: &Arc<State>, peer: usize, socket: TcpStream, outbox: Outbox) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(state.timeout))?;
        let (state, socket) = (state.clone(), Arc::new(socket));
        let (to_write, to_read) = (socket.clone(), socket.clone());
        thread::Builder::new().spawn(move || write_all(&to_write, &outbox))?;
        Ok(Self { socket, reader: thread::Builder::new().spawn(move || read_all(&state, peer, &to_read))? })
    }

    pub fn is_open(&self) -> bool {
        !self.reader.is_finished()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// The reader notices whatever goes wrong.
fn write_all(socket: &TcpStream, outbox: &Outbox) {
    let beat = |_| Some(Frame::bare(Kind::Beat, 0));
    while outbox.recv_timeout(BEAT).unwrap_or_else(beat).is_some_and(|frame| frame.write(socket).is_ok()) {}
    _ = socket.shutdown(Shutdown::Write);
}

fn read_all(state: &State, peer: usize, socket: &TcpStream) {
    let error = loop {
        match Frame::read(socket) {
            Ok(frame) => state.route(frame),
            Err(error) => break error,
        }
    };
    // Once rank 0 has gone, so has the way to every other.
    let ranks = if peer == 0 { 0..state.size } else { 0..0 };
    match error.kind() {
        _ if state.has_left(peer) || state.has_left(state.rank) => {}
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            drop(state.fail(&format!("rank {peer} has been silent for {:?}", state.timeout)))
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
            drop(state.fail(&format!("rank {peer} has died: its connection closed")))
        }
        _ => drop(state.fail(&format!("rank {peer} is lost: {error}"))),
    }
    ranks.filter(|&rank| rank != state.rank).for_each(|from| state.route(Frame::bare(Kind::Left, from)));
    state.post(peer, None);
}
