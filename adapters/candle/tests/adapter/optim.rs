use crate::support::{assert_close, assert_refused, on_each_device, random};
use candle_core::{DType, Result, Tensor, Var};
use candle_nn::Optimizer;
use warpsmith_candle::{AdamW, ParamsAdamW};

const VARIABLES: [(&[usize], DType); 7] = [
    (&[3, 5], DType::F32),
    (&[1031], DType::F32),
    (&[], DType::F32),
    (&[2, 4], DType::F64),
    (&[40], DType::BF16),
    (&[7], DType::F16),
    (&[2], DType::F32),
];

#[test]
fn variables_of_every_type_follow_candle_s_own() {
    on_each_device(|device| {
        let make = |wide: Option<DType>| -> Result<Vec<Var>> {
            let each = |(&(shape, dtype), seed)| {
                Var::from_tensor(&random(shape, dtype, seed, device)?.to_dtype(wide.unwrap_or(dtype))?)
            };
            VARIABLES.iter().zip(1..).map(each).collect()
        };
        let (ours, theirs) = (make(None)?, make(Some(DType::F64))?);
        let params = ParamsAdamW { lr: 0.05, beta1: 0.8, beta2: 0.9, eps: 1e-3, weight_decay: 0.5 };
        let (mut adamw, mut candles) = (
            AdamW::new([&ours[..], &ours[..1]].concat(), params.clone())?,
            candle_nn::AdamW::new(theirs.clone(), params)?,
        );
        for step in 0..3 {
            // The last variable gets no gradient.
            let loss = |variables: &[Var]| {
                variables[..6].iter().try_fold(Tensor::new(0f64, device)?, |sum, variable| {
                    let slopes =
                        random(variable.dims(), DType::BF16, 10 + step, device)?.to_dtype(DType::F64)?;
                    sum + (variable.to_dtype(DType::F64)? * slopes)?.sum_all()?
                })
            };
            adamw.backward_step(&loss(&ours)?)?;
            candles.backward_step(&loss(&theirs)?)?;
            adamw.set_learning_rate(0.1);
            candles.set_learning_rate(0.1);
            // A variable that is set between steps goes on from there.
            [&ours[4], &theirs[4]].iter().try_for_each(|variable| variable.set(&variable.neg()?))?;
        }
        ours.iter().zip(&theirs).try_for_each(|(ours, theirs)| assert_close("a variable", ours, theirs, 1.))
    });
}

#[test]
fn a_gradient_that_lies_in_a_variable_is_refused() {
    on_each_device(|device| {
        let variable = Var::ones(4, DType::F32, device)?;
        let mut gradients = variable.sum_all()?.backward()?;
        gradients.insert(&variable, variable.as_tensor().clone());
        assert_refused(
            AdamW::new_lr(vec![variable], 0.1)?.step(&gradients),
            "adamw: inputs: expected tensors with storage",
        );
        Ok(())
    });
}
