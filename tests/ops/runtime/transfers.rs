use super::keep_busy;
use crate::support::{alone_on_the_gpu, assert_refused, huge, streams};
use warpsmith::*;

#[test]
fn every_type_goes_up_and_down_through_views() -> Result<()> {
    fn check<T: Element>(stream: &Stream, from: fn(u8) -> T) -> Result<()> {
        let mut x = stream.zeros::<T>([2, 3])?;
        stream.upload_into(&[1, 2, 3, 4].map(from), x.view_mut().slice(1, 1..)?.t())?;
        assert_eq!(stream.download(&x)?, [0, 1, 3, 0, 2, 4].map(from));
        assert_eq!(stream.download(x.select(0, 1)?)?, [0, 2, 4].map(from));
        assert_eq!(stream.download(x.select(1, 2)?.broadcast([2, 2])?)?, [3, 4, 3, 4].map(from));
        assert_eq!(stream.download(&stream.upload(&[from(9)], [])?)?, [from(9)]);
        assert_eq!(stream.download(&stream.upload::<T>(&[], [3, 0])?)?, []);
        Ok(())
    }
    for stream in streams() {
        check(&stream, f16::from)?;
        check(&stream, bf16::from)?;
        check(&stream, f32::from)?;
        check(&stream, f64::from)?;
        check(&stream, u8::from)?;
        check(&stream, u32::from)?;
        check(&stream, i32::from)?;
        check(&stream, i64::from)?;
    }
    Ok(())
}

#[test]
fn data_of_another_length_is_refused() -> Result<()> {
    for stream in streams() {
        let mut x = stream.upload(&[7u8; 3], [3])?;
        assert_refused(stream.upload(&[1u8; 3], [2, 2]), "upload", "data");
        assert_refused(stream.upload_into(&[1; 2], &mut x), "upload", "data");
        assert_refused(stream.upload_into(&[1; 4], &mut x), "upload", "data");
        assert_eq!(stream.download(&x)?, [7; 3]);
    }
    Ok(())
}

#[test]
fn an_upload_behind_a_busy_stream_has_finished_with_its_data() -> Result<()> {
    for stream in streams() {
        // Both sides of each size at which a GPU changes the route.
        for len in [1, 64 << 10, (64 << 10) + 1, 32 << 20, (32 << 20) + 1] {
            let (mut data, mut tensors) = (vec![0u8; len], Vec::new());
            keep_busy(&stream)?;
            for value in 1..=3 {
                data.fill(value);
                tensors.push(stream.upload(&data, [len])?);
            }
            for (value, tensor) in (1..).zip(&tensors) {
                data.fill(value);
                assert!(stream.download(tensor)? == data, "upload {value} of {len} bytes");
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn no_call_on_pooled_memory_waits_unless_it_returns_data() {
    alone_on_the_gpu(|stream| {
        let (other, data) = (stream.device().stream()?, vec![1.0f32; 1 << 18]);
        let mut reached = Vec::new();
        // The first round compiles the kernels and fills the pools.
        for _ in 0..2 {
            (0..8).try_for_each(|_| keep_busy(stream))?;
            let busy = stream.record_event()?;
            let x = stream.upload(&data, [64, 4096])?;
            let (graph, y) = stream.capture(|| RmsNorm::new(0.0).forward(stream, &x))?;
            graph.replay(stream)?;
            let z = softmax(&other, y.t(), 1)?;
            drop((x, y));
            reached.push(busy.is_reached()?);
            assert!(other.download(&z)?.iter().all(|z| (z * 64.0 - 1.0).abs() < 1e-5));
        }
        assert!(!reached[1], "the host waited for the GPU");
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn huge_tensor_is_reached_past_2_to_the_32() {
    huge(|stream| {
        let mut x = stream.zeros::<u8>([5, 1 << 30]).unwrap();
        stream.upload_into(&[1, 2, 3, 4, 5], x.view_mut().select(1, 7).unwrap()).unwrap();
        stream.upload_into(&[8, 9], x.view_mut().select(0, 4).unwrap().slice(0, 8..10).unwrap()).unwrap();
        let corner = x.slice(0, 3..).unwrap().slice(1, 6..10).unwrap();
        assert_eq!(stream.download(corner).unwrap(), [0, 4, 0, 0, 0, 5, 8, 9]);
    });
}

#[test]
fn a_copy_between_any_two_devices_follows_the_work_on_both() -> Result<()> {
    let streams = || streams().into_iter().chain(Device::cpu().stream());
    for (from, to) in
        streams().flat_map(|from| streams().map(move |to| (from.device().stream().unwrap(), to)))
    {
        let (mut x, mut y) = (from.zeros::<i32>([2, 3])?, to.zeros([2, 3])?);
        keep_busy(&from)?;
        from.upload_into(&[1, 2, 3, 4, 5, 6], &mut x)?;
        let dense = copy_between(&from, &x, &to)?;
        keep_busy(&to)?;
        copy_between_into(&from, x.slice(1, 1..)?.t(), &to, y.view_mut().slice(1, ..2)?)?;
        let again = copy_between(&from, &x, &to)?;
        fill(&from.device().stream()?, 9, &mut x)?;
        assert_eq!(
            [to.download(&dense)?, to.download(&again)?, to.download(&y)?],
            [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6], [2, 5, 0, 3, 6, 0]]
        );

        assert_eq!(copy_between(&from, x.slice(0, ..0)?, &to)?.shape(), [0, 3]);
        assert_refused(copy_between_into(&from, x.t(), &to, &mut y), "copy_between", "y");
        assert!(matches!(to.capture(|| copy_between(&from, &x, &to)), Err(Error::NotCapturable { .. })));
        if from.device() != to.device() {
            assert_refused(copy_between(&to, &x, &from), "copy_between", "x");
        }
    }
    Ok(())
}
