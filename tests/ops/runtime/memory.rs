use super::keep_busy;
use crate::support::{alone_on_the_gpu, is_unpooled, streams};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use warpsmith::*;

#[test]
fn pooled_memory_is_reused_and_can_be_released() -> Result<()> {
    for stream in streams() {
        let x = stream.zeros::<u8>([1000])?;
        (0..100).try_for_each(|len| stream.zeros::<u8>([len * 10]).map(drop))?;
        stream.release_memory();
        let usage = stream.memory_usage();
        assert_eq!((usage.used_bytes, usage.driver_allocations), (1024, 1));
        assert_eq!(stream.download(&x)?, [0; 1000]);

        drop(x);
        stream.reserve_memory(5 << 20)?;
        assert!(stream.memory_usage().held_bytes >= usage.held_bytes + (5 << 20));
        stream.release_memory();
        assert_eq!(stream.memory_usage().held_bytes, 0);
    }
    Ok(())
}

#[test]
fn live_tensors_never_overlap_however_they_come_and_go() -> Result<()> {
    for stream in streams() {
        let (mut random, mut live) = (SmallRng::seed_from_u64(1), Vec::new());
        for value in 0..=u8::MAX {
            let len = random.random_range(0..1 << 22) >> random.random_range(0..16);
            live.push((value, stream.upload(&vec![value; len], [len])?));
            while live.len() > if value < u8::MAX { random.random_range(4..24) } else { 0 } {
                let (value, tensor) = live.swap_remove(random.random_range(0..live.len()));
                assert!(stream.download(&tensor)? == vec![value; tensor.len()]);
            }
        }
        assert_eq!(stream.memory_usage().used_bytes, 0);
        assert_eq!(stream.memory_usage().held_bytes == 0, is_unpooled());
    }
    Ok(())
}

#[track_caller]
fn assert_out_of_memory<R: std::fmt::Debug>(result: Result<R>) {
    let error = result.unwrap_err();
    assert!(
        matches!(error, Error::OutOfMemory { .. }) && error.to_string().contains("drop tensors"),
        "{error}"
    );
}

#[test]
fn after_asking_for_too_much_the_next_call_works() -> Result<()> {
    for stream in streams() {
        let x = stream.upload(&[3.0f32], [1])?;
        let vast = x.broadcast([1 << 20, 1 << 24])?;
        assert_out_of_memory(stream.zeros::<f64>([1 << 56]));
        assert_out_of_memory(stream.reserve_memory(usize::MAX));
        assert_out_of_memory(stream.download(vast));
        assert_out_of_memory(softmax(&stream, vast, 1));
        assert_out_of_memory(stream.capture(|| copy(&stream, vast)));
        assert_eq!(stream.download(&softmax(&stream, &x, 0)?)?, [1.0]);
        assert_eq!(stream.memory_usage().used_bytes, 256);
    }
    Ok(())
}

/// Tensors that leave less than a gigabyte of the device free.
fn exhaust(stream: &Stream) -> Vec<Tensor<u8>> {
    let mut tensors = Vec::new();
    loop {
        match stream.zeros([1 << 30]) {
            Ok(tensor) => tensors.push(tensor),
            refusal => {
                assert_out_of_memory(refusal);
                return tensors;
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn huge_pooled_demand_exhausts_the_gpu_which_then_recovers() {
    alone_on_the_gpu(|stream| {
        let portable = stream.device().portable().stream()?;
        let mut y = stream.zeros::<f32>([1 << 14, 1 << 15])?;
        fill(stream, 7.0, &mut y)?;
        // Compiling takes memory too.
        keep_busy(stream)?;
        stream.plan(|| softmax_into(stream, InPlace, 0, &mut y))?.preload()?;

        let mut hoard = exhaust(stream);
        assert_out_of_memory(softmax_into(stream, InPlace, 0, &mut y));
        assert_eq!(stream.download(y.select(0, 0)?.slice(0, ..2)?)?, [7.0; 2]);

        // What one pool has spare goes to another, even while the first one's stream is busy.
        let gigabytes = hoard.len();
        hoard.pop();
        keep_busy(stream)?;
        drop(hoard);
        assert!(exhaust(&portable).len() + 1 >= gigabytes);

        softmax_into(stream, InPlace, 0, &mut y)?;
        let corner = stream.download(y.select(0, 0)?.select(0, 0)?)?[0];
        assert!((corner * 16384.0 - 1.0).abs() < 1e-5, "{corner}");
        Ok(())
    });
}

#[test]
fn a_pooled_tensor_that_keeps_growing_leaves_little_behind() -> Result<()> {
    const LAST: usize = 50_000_000;
    for stream in streams() {
        let grow = || (1..=50).try_for_each(|step| stream.empty::<u8>([step * LAST / 50]).map(drop));
        let (graph, ()) = stream.capture(grow)?;
        assert!(graph.memory_usage().held_bytes < 4 * LAST, "{:?}", graph.memory_usage());
        grow()?;
        let usage = stream.memory_usage();
        assert!(usage.held_bytes < 2 * LAST, "{usage:?}");
        grow()?;
        assert_eq!(stream.memory_usage(), usage);
    }
    Ok(())
}
