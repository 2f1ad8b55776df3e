//! How the ranks find each other: rank 0 listens, and the others call until it answers.

use super::State;
use super::link::{Frame, Kind, read_words};
use crate::{Failure, World};
use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

/// The first word of a call, ahead of the caller's rank and its world's size. Its last letter is the protocol's version.
const GREETING: u64 = u64::from_le_bytes(*b"warpsmt1");
/// For one attempt to call, and for a caller's first words.
const ATTEMPT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(10);

/// Shows `linked` each rank that this one has a connection to.
pub fn meet(
    world: &World,
    state: &State,
    mut linked: impl FnMut(usize, TcpStream) -> io::Result<()>,
) -> Result<(), Failure> {
    let place = format!("{}:{}", world.host, world.port);
    match world.rank() {
        _ if world.size() == 1 => Ok(()),
        0 => {
            let listener =
                listen(world).map_err(|error| format!("rank 0 cannot listen at {place}: {error}"))?;
            answer_all(world, state, &listener, linked)
        }
        _ => {
            let start = Instant::now();
            loop {
                match call(world) {
                    Ok(socket) => return linked(0, socket).map_err(|error| error.to_string()),
                    Err(error) if start.elapsed() > world.timeout => {
                        return Err(format!(
                            "rank 0 did not answer at {place} within {:?}: {error}",
                            world.timeout
                        ));
                    }
                    Err(_) => thread::sleep(PAUSE),
                }
            }
        }
    }
}

fn addresses(world: &World) -> io::Result<impl Iterator<Item = SocketAddr> + use<>> {
    (world.host.as_str(), world.port).to_socket_addrs()
}

/// A machine often takes its own name for a loopback address, where no other could reach it. So only a host that says
/// "loopback" in so many words keeps the port to this machine.
fn listen(world: &World) -> io::Result<TcpListener> {
    let is_local = world.host == "localhost" || world.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let bound = addresses(world)?.map(|address| match address {
        _ if is_local => address,
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, world.port).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, world.port).into(),
    });
    let listener = TcpListener::bind(&bound.collect::<Vec<_>>()[..])?;
    listener.set_nonblocking(true).map(|()| listener)
}

fn call(world: &World) -> io::Result<TcpStream> {
    let no_address = Err(io::Error::other("the name has no address"));
    let mut socket = addresses(world)?.fold(no_address, |found, address| {
        found.or_else(|_| TcpStream::connect_timeout(&address, ATTEMPT))
    })?;
    // With nobody listening, the system may give the call that very port for its own end.
    if socket.local_addr()? == socket.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let greeting = [GREETING, world.rank() as u64, world.size() as u64].map(u64::to_le_bytes);
    socket.write_all(greeting.as_flattened()).map(|()| socket)
}

fn answer_all(
    world: &World,
    state: &State,
    listener: &TcpListener,
    mut linked: impl FnMut(usize, TcpStream) -> io::Result<()>,
) -> Result<(), Failure> {
    let (start, mut missing) = (Instant::now(), BTreeSet::from_iter(1..world.size()));
    while !missing.is_empty() {
        state.check()?;
        if start.elapsed() > world.timeout {
            let ranks = Vec::from_iter(missing.iter().map(|rank| format!("rank {rank}"))).join(", ");
            return Err(format!("{ranks} did not come within {:?}", world.timeout));
        }
        let Ok((socket, [rank, size])) = answer(listener) else {
            thread::sleep(PAUSE);
            continue;
        };
        let failure = match size == world.size() {
            true if missing.remove(&rank) => {
                linked(rank, socket).map_err(|error| error.to_string())?;
                continue;
            }
            true => format!("two processes have the rank {rank}"),
            false => format!("rank {rank} has a world of {size}, and rank 0 one of {}", world.size()),
        };
        _ = Frame { kind: Kind::Failed, from: 0, to: rank, bytes: failure.clone().into() }.write(&socket);
        return Err(failure);
    }
    Ok(())
}

/// The next caller, with its rank and its world's size. There may be none yet, or one that is no rank.
fn answer(listener: &TcpListener) -> io::Result<(TcpStream, [usize; 2])> {
    let (socket, _) = listener.accept()?;
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(ATTEMPT))?;
    let [greeting, rank, size] = read_words(&socket)?;
    if greeting as u64 == GREETING {
        Ok((socket, [rank, size]))
    } else {
        Err(io::ErrorKind::InvalidData.into())
    }
}
