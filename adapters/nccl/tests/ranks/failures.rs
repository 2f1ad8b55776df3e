use crate::support::{TIMEOUT, free_port, on_ranks};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{process, thread};
use warpsmith::*;
use warpsmith_nccl::{Communicator, Reduce, World};
use warpsmith_testing::assert_refused;

const SECOND: Duration = Duration::from_secs(1);

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, words: &str) {
    let error = outcome.err().expect("it should have failed").to_string();
    assert!(error.contains(words), "no `{words}` in: {error}");
}

/// After one sum that works, the `victim` has its `fate`, while the others wait for it in a graph.
fn survive(victim: usize, fate: impl FnOnce(&Communicator), words: &str) {
    on_ranks(3, |stream, ranks| {
        let mut x = stream.zeros::<f32>([1 << 10])?;
        let (graph, ()) = stream.capture(|| ranks.all_reduce_into(stream, Reduce::Sum, InPlace, &mut x))?;
        graph.replay(stream)?;
        ranks.synchronize(stream)?;
        ranks.share(&[])?;
        let start = Instant::now();
        if ranks.rank() == victim {
            thread::sleep(SECOND / 2);
            fate(&ranks);
            return Ok(());
        }
        assert_fails(graph.replay(stream).and_then(|()| ranks.synchronize(stream)), words);
        assert_fails(ranks.all_gather(stream, &x), words);
        // The stream is free again.
        stream.synchronize()?;
        drop((graph, ranks));
        assert!(start.elapsed() < TIMEOUT / 2);
        Ok(())
    });
}

#[test]
fn a_rank_that_dies_is_named_to_the_others() {
    survive(2, |_| process::exit(0), "rank 2 has died");
}

#[test]
fn so_is_the_one_that_relays() {
    survive(0, |_| process::exit(0), "rank 0 has died");
}

#[test]
fn an_abort_gives_the_others_its_reason() {
    survive(1, |ranks| ranks.abort("its disk is full"), "rank 1 has failed: its disk is full");
}

fn join(rank: usize, size: usize, port: u16) -> Result<Communicator> {
    Communicator::new(&Device::cpu(), &World::new(rank, size, "localhost", port)?.timeout(2 * SECOND))
}

/// What `work` gives for each rank and size, each in a thread.
fn in_threads<R: Send>(worlds: &[[usize; 2]], work: impl Fn(Result<Communicator>) -> R + Sync) -> Vec<R> {
    let (port, work) = (free_port(), &work);
    thread::scope(|scope| {
        let threads = Vec::from_iter(
            worlds.iter().map(|&[rank, size]| scope.spawn(move || work(join(rank, size, port)))),
        );
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn ranks_that_never_come_or_do_not_fit_are_named() {
    in_threads(&[[0, 4], [2, 4]], |ranks| assert_fails(ranks, "rank 1, rank 3 did not come within 2s"));
    in_threads(&[[1, 2]], |ranks| assert_fails(ranks, "rank 0 did not answer at localhost"));
    in_threads(&[[0, 2], [1, 3]], |ranks| {
        assert_fails(ranks, "rank 1 has a world of 3, and rank 0 one of 2")
    });
    in_threads(&[[0, 3], [1, 3], [1, 3]], |ranks| assert_fails(ranks, "two processes have the rank 1"));
    assert_refused(World::new(2, 2, "localhost", 1), "World", "rank");
    assert_refused(World::new(0, 2, "localhost", 0), "World", "port");
}

#[test]
fn a_silent_rank_is_given_up_and_a_taken_port_is_named() {
    let silent = TcpListener::bind("localhost:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    assert_fails(join(1, 2, port), "rank 0 has been silent for 2s");
    assert_fails(
        Communicator::new(
            &Device::cpu(),
            &World::new(0, 2, &silent.local_addr().unwrap().ip().to_string(), port).unwrap(),
        ),
        "cannot listen",
    );
}

#[test]
fn a_slow_rank_is_waited_for_and_one_that_has_left_is_not() {
    let outcomes = in_threads(&[[0, 3], [1, 3], [2, 3]], |ranks| {
        let ranks = ranks?;
        thread::sleep(if ranks.rank() == 1 { 3 * SECOND } else { Duration::ZERO });
        ranks.share(&[])?;
        // Rank 0 still relays for the others when it is done.
        let stream = Device::cpu().stream()?;
        match ranks.rank() {
            0 => Ok(()),
            1 => ranks.send(&stream, &stream.upload(&[5], [1])?, 2),
            _ => {
                assert_eq!(stream.download(&ranks.receive::<i32>(&stream, 1, [1])?)?, [5]);
                assert_fails(ranks.receive::<i32>(&stream, 1, [1]), "rank 1 has left");
                Ok(())
            }
        }
    });
    outcomes.into_iter().for_each(Result::unwrap);
}

#[test]
fn a_caller_that_is_no_rank_is_ignored() {
    let port = free_port();
    let first = thread::spawn(move || join(0, 2, port)?.share(&[0]));
    let mut stranger =
        std::iter::repeat_with(|| TcpStream::connect(("localhost", port))).flatten().next().unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    assert_eq!(join(1, 2, port).unwrap().share(&[1]).unwrap(), first.join().unwrap().unwrap());
}

#[test]
fn on_the_executor_other_lengths_are_caught() {
    in_threads(&[[0, 2], [1, 2]], |ranks| {
        let (ranks, stream) = (ranks.unwrap(), Device::cpu().stream().unwrap());
        assert_fails(
            ranks.all_reduce(&stream, Reduce::Sum, &stream.zeros::<f32>([1 + ranks.rank()]).unwrap()),
            "bytes from rank",
        );
    });
}
