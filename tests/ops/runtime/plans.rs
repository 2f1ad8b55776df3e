use crate::support::{assert_refused, family_of, streams};
use warpsmith::*;

#[test]
fn a_plan_writes_nothing_and_takes_no_memory() -> Result<()> {
    for stream in streams() {
        let (mut x, mut generator) = (stream.upload(&[7.0f32; 2], [2])?, Generator::new(&stream, 1)?);
        let before = stream.memory_usage();
        stream.plan(|| {
            fill(&stream, 1.0, &mut x)?;
            Dropout::new(0.5, generator.draw(&stream)?).forward(&stream, &stream.zeros::<f64>([1 << 38])?)
        })?;
        assert_eq!(stream.memory_usage(), before);
        assert_eq!((stream.download(&x)?, generator.position(&stream)?), (vec![7.0; 2], 0));
    }
    Ok(())
}

#[test]
fn an_empty_tensor_costs_no_launch() -> Result<()> {
    for stream in streams() {
        assert_eq!(stream.empty::<f16>([3, 5])?.shape(), [3, 5]);
        assert_eq!(stream.plan(|| stream.empty::<f16>([3, 5]))?.kernels().count(), 0);
        assert_refused(stream.empty::<f16>([1; MAX_RANK + 1]), "empty", "shape");
    }
    Ok(())
}

#[test]
fn a_plan_names_its_kernels_scratch_and_accumulator() -> Result<()> {
    for stream in streams() {
        let (half, double) = (stream.zeros::<f16>([64, 64])?, stream.zeros::<f64>([64])?);
        let plan = stream.plan(|| softmax(&stream, &RmsNorm::new(0.0).forward(&stream, &half)?, 1))?;
        assert!(plan.kernels().map(family_of).eq(["norm", "softmax"]));
        assert_eq!(
            (plan.scratch_bytes(), plan.accumulator(), plan.is_bit_stable()),
            (0, Some(DType::F32), true)
        );
        plan.preload()?;

        assert_eq!(
            stream.plan(|| RmsNorm::new(0.0).forward(&stream, half.t()))?.scratch_bytes(),
            64 * 64 * 2
        );
        assert_eq!(stream.plan(|| softmax(&stream, &double, 0))?.accumulator(), Some(DType::F64));
        assert_eq!(stream.plan(|| copy(&stream, &double))?.accumulator(), None);
        assert_refused(stream.plan(|| softmax(&stream, &double, 1)), "softmax", "axis");
    }
    Ok(())
}

#[test]
fn a_tensor_that_escapes_a_plan_has_no_contents_to_use() -> Result<()> {
    for stream in streams() {
        let mut escaped = None;
        stream.plan(|| stream.zeros::<f32>([4]).map(|tensor| escaped = Some(tensor)))?;
        let mut escaped = escaped.unwrap();
        assert_refused(stream.download(&escaped), "download", "from");
        assert_refused(fill(&stream, 1.0, &mut escaped), "fill", "y");
        assert_refused(stream.capture(|| softmax(&stream, &escaped, 0)), "softmax", "x");
    }
    Ok(())
}

#[test]
fn with_its_pooled_scratch_reserved_a_loop_asks_the_driver_for_nothing() -> Result<()> {
    for stream in streams() {
        // The operands come from another pool, and so leave no spare room in this one.
        let owner = stream.device().stream()?;
        let side = if stream.device().is_gpu() { 1500 } else { 40 };
        let (x, mut y) = (owner.zeros::<f32>([side, side])?, owner.zeros::<f32>([side, side])?);
        let (norm, mut dweight) = (LayerNorm::new(1e-5), owner.zeros::<f32>([side])?);
        let (_, statistics) = norm.forward_saving(&owner, &x)?;
        let mut calls = || {
            softmax_into(&stream, &x, 0, &mut y)?;
            matmul_into(&stream, x.slice(1, ..side - 1)?, x.slice(0, 1..)?, y.view_mut().t())?;
            let gradients = NormGradientsMut::new().dx(y.view_mut().t()).dweight(&mut dweight);
            norm.backward_into(&stream, x.t(), x.t(), &statistics, gradients)
        };
        let scratch = stream.plan(&mut calls)?.scratch_bytes();
        assert!(scratch > 3 * 4 * side * side, "three dense copies and the partial sums");
        stream.reserve_memory(scratch)?;
        let reserved = stream.memory_usage();
        (0..3).try_for_each(|_| calls())?;
        assert_eq!((stream.memory_usage(), reserved.driver_allocations), (reserved, 1));
    }
    Ok(())
}
