use super::keep_busy;
use super::order::with_slow_and_quick;
use crate::support::{Array, assert_refused, bits, huge, streams};
use std::panic::{AssertUnwindSafe, catch_unwind};
use warpsmith::*;

/// Outputs, scratch, staged copies and temporaries of many sizes, with rows wide enough for a cluster.
fn step(stream: &Stream, x: &Tensor<f32>) -> Result<Tensor<f32>> {
    let norm = LayerNorm::new(1e-5).weight(x.select(0, 0)?);
    let (y, statistics) = norm.forward_saving(stream, x)?;
    let gradients = norm.backward(stream, &softmax(stream, &y, 1)?, x, &statistics)?;
    drop((y, statistics));
    let narrow = log_softmax(stream, gradients.dx.slice(1, ..9)?, 0)?;
    RmsNorm::new(1e-5).weight(gradients.dweight.unwrap().slice(0, ..9)?).forward(stream, &narrow)
}

#[test]
fn a_replay_gives_the_bits_of_the_calls_on_each_new_input() -> Result<()> {
    for stream in streams() {
        let mut x = stream.zeros::<f32>([2, 9000])?;
        // Captured first: when this test runs alone, no kernel of the step is compiled yet.
        let (graph, y) = stream.capture(|| step(&stream, &x))?;
        for seed in 0..2 {
            stream.upload_into(&Array::random::<f32>(x.shape(), seed).elements(), &mut x)?;
            graph.replay(&stream)?;
            assert_eq!(bits(&stream, &y), bits(&stream, &step(&stream, &x)?));
        }
    }
    Ok(())
}

#[test]
fn only_what_a_graph_has_not_yet_written_is_ready() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let is_ready = |view: View<f32>| stream.call("op", |call| Ok(call.input("x", view)?.is_ready()));
    let mut x = stream.zeros::<f32>([8])?;
    assert!(!is_ready(x.view())?);
    let (_, found) = stream.capture(|| {
        let before = is_ready(x.view())?;
        let as_output =
            stream.call("op", |call| Ok(call.output("y", x.view_mut().slice(0, 6..)?)?.is_ready()))?;
        let temporary = is_ready(stream.empty([8])?.view())?;
        Ok([before, is_ready(x.slice(0, ..6)?)?, as_output, is_ready(x.slice(0, ..7)?)?, temporary])
    })?;
    assert_eq!(found, [true, true, false, false, false]);
    Ok(())
}

#[test]
fn capturing_runs_nothing_and_an_empty_graph_replays() -> Result<()> {
    for stream in streams() {
        let mut x = stream.upload(&[7], [1])?;
        let (graph, ()) = stream.capture(|| fill(&stream, 1, &mut x))?;
        stream.capture(|| Ok(()))?.0.replay(&stream)?;
        assert_eq!(stream.download(&x)?, [7]);
        graph.replay(&stream)?;
        assert_eq!(stream.download(&x)?, [1]);
    }
    Ok(())
}

#[test]
fn a_graph_keeps_its_inputs_and_its_temporaries_to_itself() -> Result<()> {
    for stream in streams() {
        let (early, late) = (stream.upload(&[1, 2], [2])?, stream.upload(&[3, 4], [2])?);
        let (graph, outputs) = stream.capture(|| {
            let first = copy(&stream, &copy(&stream, &early)?)?;
            drop(early);
            Ok([first, copy(&stream, &copy(&stream, &late)?)?])
        })?;
        drop(late);
        let newcomers: Vec<_> = (0..8).map(|_| stream.upload(&[9, 9], [2])).collect::<Result<_>>()?;
        graph.replay(&stream)?;
        drop(graph);
        assert_eq!([stream.download(&outputs[0])?, stream.download(&outputs[1])?], [[1, 2], [3, 4]]);
        assert!(newcomers.iter().all(|tensor| stream.download(tensor).unwrap() == [9, 9]));
        drop(newcomers);
        assert_eq!(stream.memory_usage().used_bytes, 0, "the inputs went with the graph");
    }
    Ok(())
}

#[test]
fn a_graph_says_how_much_it_has_pooled() -> Result<()> {
    const BYTES: usize = 8 << 20;
    for stream in streams() {
        let (graph, _kept) = stream.capture(|| {
            drop([stream.empty::<u8>([BYTES])?, stream.empty([BYTES])?]);
            stream.empty::<u8>([BYTES])
        })?;
        let usage = graph.memory_usage();
        assert_eq!([usage.used_bytes, usage.held_bytes], [BYTES, 2 * BYTES]);
        assert_eq!(stream.memory_usage().held_bytes, 0);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn huge_temporaries_share_pooled_memory() {
    huge(|stream| {
        // A terabyte in all, and a gigabyte at a time.
        let calls = || (0..1000).try_for_each(|_| stream.zeros::<u8>([1 << 30]).map(drop));
        stream.capture(calls).expect("the temporaries fit");
    });
}

#[test]
fn graphs_that_share_a_tensor_are_ordered_on_any_streams() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let mut x = slow.zeros::<i32>([100])?;
        let (producer, shared) = quick.capture(|| copy(quick, &x))?;
        let (consumer, y) = slow.capture(|| copy(slow, &copy(slow, &shared)?))?;
        for value in 1..3 {
            fill(quick, value, &mut x)?;
            keep_busy(slow)?;
            producer.replay(slow)?;
            consumer.replay(quick)?;
            assert_eq!(quick.download(&y)?, [value; 100]);
        }
        // A slow replay still has to read the input that is overwritten here.
        keep_busy(slow)?;
        producer.replay(slow)?;
        fill(quick, -1, &mut x)?;
        assert_eq!(quick.download(&shared)?, [2; 100]);
        Ok(())
    })
}

#[test]
fn replays_take_turns_with_their_temporaries_until_the_graph_is_gone() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let (mut counts, third) = (quick.zeros::<f32>([100])?, quick.device().stream()?);
        // These touch nothing but temporaries, which are allocated in the order of `slow`.
        keep_busy(slow)?;
        let (private, ()) = slow.capture(|| slow.zeros::<f32>([100]).map(drop))?;
        [quick, &third].into_iter().try_for_each(|stream| private.replay(stream))?;
        drop(private);

        let (graph, ()) = slow.capture(|| copy_into(slow, &add_scalar(slow, &counts, 1.0)?, &mut counts))?;
        [slow, quick, &third].into_iter().try_for_each(|stream| graph.replay(stream))?;
        assert_eq!(quick.download(&counts)?, [3.0; 100]);
        Ok(())
    })
}

#[test]
fn a_graph_outlives_its_stream_and_can_be_dropped_as_it_runs() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let (x, maker) = (quick.upload(&[5; 100], [100])?, quick.device().stream()?);
        let (graph, y) = maker.capture(|| copy(&maker, &copy(&maker, &x)?))?;
        drop((maker, x));
        keep_busy(slow)?;
        graph.replay(slow)?;
        drop(graph);
        let reused = quick.upload(&[6; 100], [100])?;
        assert_eq!([quick.download(&y)?, quick.download(&reused)?], [[5; 100], [6; 100]]);
        Ok(())
    })
}

#[test]
fn replays_from_many_threads_each_count() -> Result<()> {
    for stream in streams() {
        let mut generator = Generator::new(&stream, 0)?;
        let (graph, _) = stream.capture(|| generator.draw(&stream))?;
        std::thread::scope(|scope| {
            for _ in 0..4 {
                let (graph, stream) = (&graph, stream.device().stream().unwrap());
                scope.spawn(move || (0..50).for_each(|_| graph.replay(&stream).unwrap()));
            }
        });
        assert_eq!(generator.position(&stream)?, 200);
    }
    Ok(())
}

#[test]
fn what_needs_the_host_is_refused_inside_a_capture_or_a_plan() -> Result<()> {
    for stream in streams() {
        let (mut x, event) = (stream.upload(&[7], [1])?, stream.record_event()?);
        let (graph, ()) = stream.capture(|| Ok(()))?;
        let mut calls = || {
            let results = [
                ("upload", stream.upload(&[1], [1]).map(drop)),
                ("upload", stream.upload_into(&[1], &mut x)),
                ("download", stream.download(&x).map(drop)),
                ("synchronize", stream.synchronize()),
                ("record_event", stream.record_event().map(drop)),
                ("wait_for", stream.wait_for(&event)),
                ("reserve_memory", stream.reserve_memory(1)),
                ("replay", graph.replay(&stream)),
                ("capture", stream.capture(|| Ok(())).map(drop)),
                ("plan", stream.plan(|| Ok(())).map(drop)),
            ];
            for (name, result) in results {
                assert!(
                    matches!(result, Err(Error::NotCapturable { op, .. }) if op == name),
                    "{name}: {result:?}"
                );
            }
            Ok(())
        };
        stream.plan(&mut calls)?;
        stream.capture(&mut calls)?.0.replay(&stream)?;
        assert_eq!(stream.download(&x)?, [7]);
    }
    Ok(())
}

#[test]
fn an_error_or_a_panic_ends_a_capture_and_runs_none_of_it() -> Result<()> {
    for stream in streams() {
        let mut x = stream.upload(&[7.0f32], [1])?;
        let refused = stream.capture(|| fill(&stream, 1.0, &mut x).and_then(|()| softmax(&stream, &x, 5)));
        assert_refused(refused, "softmax", "axis");
        let panicking = || stream.capture::<()>(|| fill(&stream, 2.0, &mut x).map(|()| panic!("on purpose")));
        assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
        assert_eq!(stream.download(&copy(&stream, &x)?)?, [7.0]);
        drop(x);
        assert_eq!(stream.memory_usage().used_bytes, 0);
    }
    Ok(())
}
