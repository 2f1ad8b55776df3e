use crate::support::on_ranks;
use warpsmith::*;
use warpsmith_nccl::{Communicator, Reduce};
use warpsmith_testing::{Placed, Placement, assert_refused};

/// Small numbers, which every type holds and adds exactly.
fn of_rank(rank: usize, len: usize) -> impl Iterator<Item = u8> {
    (0..len).map(move |i| ((i * 7 + rank * 5) % 11) as u8)
}

fn check<T: Element + From<u8>>(stream: &Stream, ranks: &Communicator, placement: Placement) -> Result<()> {
    let (rank, size, shape) = (ranks.rank(), ranks.size(), [2 * ranks.size(), 5]);
    let (len, elements) = (10 * size, |rank| Vec::from_iter(of_rank(rank, 10 * size).map(T::from)));
    let x = Placed::holding(stream, &shape, &elements(rank), placement);
    let expect = |shape: &[usize], want: &[T], call: &dyn Fn(ViewMut<T>) -> Result<()>| {
        let mut y = Placed::output(stream, shape, placement);
        call(y.view_mut())?;
        ranks.synchronize(stream).map(|()| assert_eq!(y.elements(stream), want, "{placement:?}"))
    };
    let joins = [Reduce::Sum, Reduce::Min, Reduce::Max].into_iter().zip([u8::wrapping_add, u8::min, u8::max]);
    for (reduce, join) in joins {
        let want =
            Vec::from_iter((0..len).map(|i| {
                T::from((0..size).flat_map(|rank| of_rank(rank, len).nth(i)).reduce(join).unwrap())
            }));
        expect(&shape, &want, &|y| ranks.all_reduce_into(stream, reduce, x.view(), y))?;
        expect(&[2, 5], &want[10 * rank..][..10], &|y| {
            ranks.reduce_scatter_into(stream, reduce, x.view(), y)
        })?;
    }
    let all = Vec::from_iter((0..size).flat_map(elements));
    expect(&[shape[0] * size, 5], &all, &|y| ranks.all_gather_into(stream, x.view(), y))?;
    expect(&shape, &elements(size - 1), &|mut y| {
        copy_into(stream, x.view(), &mut y)?;
        ranks.broadcast(stream, size - 1, y)
    })?;
    let (next, last) = ((rank + 1) % size, (rank + size - 1) % size);
    expect(&shape, &elements(last), &|y| ranks.send_receive_into(stream, x.view(), next, last, y))
}

fn check_all(stream: &Stream, ranks: Communicator) -> Result<()> {
    Placement::ALL.into_iter().try_for_each(|placement| check::<f32>(stream, &ranks, placement))?;
    let checks =
        [check::<f16>, check::<bf16>, check::<f64>, check::<u8>, check::<u32>, check::<i32>, check::<i64>];
    checks.into_iter().try_for_each(|check| check(stream, &ranks, Placement::Dense))
}

#[test]
fn every_call_type_and_layout_on_one_rank() {
    on_ranks(1, check_all);
}

#[test]
fn every_call_type_and_layout_on_three_ranks() {
    on_ranks(3, check_all);
}

#[test]
fn a_mean_keeps_its_last_elements() {
    on_ranks(1, |stream, ranks| {
        for len in (10..22).map(|power| (1 << power) + 8) {
            let ones = vec![bf16::ONE; len];
            assert!(
                stream.download(&ranks.all_reduce(stream, Reduce::Mean, &stream.upload(&ones, [len])?)?)?
                    == ones
            );
        }
        Ok(())
    });
}

#[test]
fn means_signs_scalars_empty_tensors_and_a_pipeline() {
    on_ranks(2, |stream, ranks| {
        let rank = ranks.rank();
        let mut x = stream.upload(&[[1.0f32, -4.0], [2.0, 1.0]][rank], [2])?;
        let scattered = ranks.reduce_scatter(stream, Reduce::Mean, &x)?;
        ranks.all_reduce_into(stream, Reduce::Mean, InPlace, &mut x)?;
        assert_eq!(
            (stream.download(&x)?, stream.download(&scattered)?),
            (vec![1.5, -1.5], vec![[1.5, -1.5][rank]])
        );
        let signed = stream.upload(&[[-3, 2][rank]], [])?;
        assert_eq!(stream.download(&ranks.all_reduce(stream, Reduce::Max, &signed)?)?, [2]);
        assert_eq!(stream.download(&ranks.all_gather(stream, &signed)?)?, [-3, 2]);
        assert_eq!(ranks.all_reduce(stream, Reduce::Sum, &stream.zeros::<f32>([0, 3])?)?.shape(), [0, 3]);
        for value in [7, 8] {
            match rank {
                1 => ranks.send(stream, &stream.upload(&[value; 3], [3])?, 0)?,
                _ => assert_eq!(stream.download(&ranks.receive::<i32>(stream, 1, [3])?)?, [value; 3]),
            }
        }
        assert_eq!(ranks.share(&vec![9; rank])?, [vec![], vec![9]]);
        ranks.synchronize(stream)
    });
}

#[test]
fn a_graph_replays_collectives_beside_its_other_work() {
    on_ranks(2, |stream, ranks| {
        const LEN: usize = 1 << 16;
        let mut x = stream.upload(&vec![ranks.rank() as f32; 2 * LEN], [2, LEN])?;
        let (graph, total) = stream.capture(|| {
            for row in 0..2 {
                add_scalar_into(stream, InPlace, 1.0, x.view_mut().select(0, row)?)?;
                stream.beside(|| {
                    ranks.all_reduce_into(stream, Reduce::Sum, InPlace, x.view_mut().select(0, row)?)
                })?;
            }
            mul_scalar(stream, &x, 0.5)
        })?;
        // The graph keeps the connection.
        drop(ranks);
        for want in [1.5, 4.0, 9.0] {
            graph.replay(stream)?;
            assert!(stream.download(&total)? == vec![want; 2 * LEN]);
        }
        Ok(())
    });
}

#[test]
fn memory_is_not_reused_under_a_collective_on_another_stream() {
    on_ranks(2, |stream, ranks| {
        const LEN: usize = 1 << 18;
        let side = stream.device().stream()?;
        for _ in 0..3 {
            let mut x = stream.zeros::<f32>([LEN])?;
            ranks.all_reduce_into(&side, Reduce::Sum, InPlace, &mut x)?;
            drop(x);
            let mut next = stream.empty([LEN])?;
            fill(stream, 5.0f32, &mut next)?;
            ranks.synchronize(&side)?;
            assert!(stream.download(&next)? == vec![5.0; LEN]);
        }
        Ok(())
    });
}

#[test]
fn bad_operands_are_refused_before_any_rank_waits() {
    on_ranks(2, |stream, ranks| {
        let (x, mut y, rank) = (stream.zeros::<f32>([3])?, stream.zeros::<f32>([4])?, ranks.rank());
        assert_refused(ranks.all_reduce_into(stream, Reduce::Sum, &x, &mut y), "all_reduce", "y");
        assert_refused(ranks.all_reduce(stream, Reduce::Mean, &stream.zeros::<i32>([1])?), "all_reduce", "x");
        assert_refused(
            ranks.all_reduce(stream, Reduce::Sum, &stream.zeros::<F8E4M3>([1])?),
            "all_reduce",
            "x",
        );
        assert_refused(ranks.reduce_scatter(stream, Reduce::Sum, &x), "reduce_scatter", "x");
        assert_refused(ranks.all_gather_into(stream, &x, &mut y), "all_gather", "y");
        assert_refused(ranks.broadcast(stream, 2, &mut y), "broadcast", "root");
        assert_refused(ranks.send(stream, &x, rank), "send", "to");
        assert_refused(ranks.receive_into(stream, 2, &mut y), "receive", "from");
        assert_refused(ranks.send_receive_into(stream, &x, rank, rank, &mut y), "send_receive", "to");
        let other = Device::cpu().portable().stream()?;
        assert_refused(ranks.all_gather(&other, &other.zeros::<f32>([1])?), "all_gather", "stream");
        assert_eq!(Vec::from_iter(stream.plan(|| ranks.all_gather(stream, &x))?.kernels()), ["all_gather"]);
        Ok(())
    });
}
