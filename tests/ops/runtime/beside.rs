use super::keep_busy;
use crate::support::{seeded, streams};
use proptest::prelude::*;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use warpsmith::*;

const ROWS: usize = 5;

proptest! {
    #![proptest_config(seeded(24))]

    /// Each step is `x[to] = 2 x[from] + its number`, through a temporary, on either branch.
    #[test]
    fn no_result_changes(steps in prop::collection::vec((0..ROWS, 0..ROWS, any::<bool>()), 1..9)) {
        let mut want = [1.0f32; ROWS];
        (0..).zip(&steps).for_each(|(number, &(from, to, _))| want[to] = 2.0 * want[from] + number as f32);
        for stream in streams() {
            let mut x = stream.upload(&[1.0f32; ROWS], [ROWS])?;
            let (graph, ()) = stream.capture(|| {
                (0..).zip(&steps).try_for_each(|(number, &(from, to, is_beside))| {
                    let mut step = || {
                        let doubled = mul_scalar(&stream, x.select(0, from)?, 2.0)?;
                        add_scalar_into(&stream, &doubled, number.into(), x.view_mut().select(0, to)?)
                    };
                    if is_beside { stream.beside(|| keep_busy(&stream).and_then(|()| stream.beside(step))) } else { step() }
                })
            })?;
            graph.replay(&stream)?;
            assert_eq!(stream.download(&x)?, want);
        }
    }
}

#[test]
fn only_a_conflict_or_the_end_waits_for_the_branch() -> Result<()> {
    let (stream, order) = (Device::cpu().stream()?, Arc::new(Mutex::new(String::new())));
    let mut x = stream.zeros::<f32>([2])?;
    let mut note = |letter: char, element: usize, writes: bool| {
        stream.call("note", |call| {
            let (view, order) = (x.view_mut().select(0, element)?, order.clone());
            if writes {
                call.output("x", view)?
            } else {
                call.input("x", view)?
            };
            let work = move |_| {
                order.lock().unwrap().push(letter);
                Ok::<_, Infallible>(())
            };
            // SAFETY: it touches no tensor.
            unsafe { call.enqueue(work) };
            Ok(())
        })
    };
    let (graph, ()) = stream.capture(|| {
        stream.beside(|| note('a', 0, false))?;
        note('b', 0, false)?;
        note('c', 1, true)?;
        note('d', 0, true)?;
        assert!(stream.beside(|| note('e', 0, true).and_then(|()| stream.synchronize())).is_err());
        note('f', 1, true)
    })?;
    graph.replay(&stream)?;
    stream.beside(|| note('g', 0, true))?;
    assert_eq!(*order.lock().unwrap(), "bcadfeg");
    Ok(())
}
