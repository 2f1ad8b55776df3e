//! Stands in for the AdamW of `candle_nn::optim`.

use crate::bridge::{Float, call_updating, invalid};
use candle_core::backprop::GradStore;
use candle_core::{DType, Result, StorageRef, Tensor, Var};
use candle_nn::Optimizer;
use std::collections::HashSet;
use warpsmith::{AdamWTensors, bf16, f16};

pub use candle_nn::ParamsAdamW;

const OP: &str = "adamw";

/// Adam with decoupled weight decay, which updates all variables of one type and device in one launch.
///
/// A 16-bit variable has f32 moments, and takes one more launch, which widens it. One that is listed twice is updated once.
///
/// ```
/// # use candle_core::{Device, Var};
/// use candle_nn::Optimizer;
///
/// let weights = Var::new(&[1f32, -1.], &Device::Cpu)?;
/// let mut adamw = warpsmith_candle::AdamW::new_lr(vec![weights.clone()], 0.5)?;
/// adamw.backward_step(&weights.sqr()?.sum_all()?)?;
/// assert!((weights.to_vec1::<f32>()?[0] - 0.495).abs() < 1e-6);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct AdamW {
    /// Those of each have one type and device.
    groups: Vec<Vec<State>>,
    steps: u64,
    params: ParamsAdamW,
}

#[derive(Debug)]
struct State {
    variable: Var,
    moments: [Tensor; 2],
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        let (mut groups, mut seen) = (Vec::<Vec<State>>::new(), HashSet::new());
        let storage_of =
            |variable: &Var| std::ptr::from_ref(StorageRef::rwlock(&variable.storage_and_layout().0)).addr();
        for variable in vars.into_iter().filter(|it| it.dtype().is_float() && seen.insert(storage_of(it))) {
            let real = match variable.dtype() {
                DType::F16 | DType::BF16 | DType::F32 => DType::F32,
                DType::F64 => DType::F64,
                other => return Err(invalid(OP, "vars", "f16, bf16, f32 or f64", other.as_str())),
            };
            let zeros = || Tensor::zeros(variable.shape(), real, variable.device());
            let is_alike = |other: &Var| {
                other.dtype() == variable.dtype() && other.device().same_device(variable.device())
            };
            let (group, moments) =
                (groups.iter_mut().find(|group| is_alike(&group[0].variable)), [zeros()?, zeros()?]);
            match group {
                Some(group) => group.push(State { variable, moments }),
                None => groups.push(vec![State { variable, moments }]),
            }
        }
        Ok(Self { groups, steps: 0, params })
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        let op = warpsmith::AdamW::new()
            .rate(lr)
            .betas(beta1, beta2)
            .eps(eps)
            .weight_decay(weight_decay)
            .step(self.steps + 1);
        for group in &self.groups {
            let updates =
                Vec::from_iter(group.iter().filter_map(|state| Some((state, grads.get(&state.variable)?))));
            match group[0].variable.dtype() {
                _ if updates.is_empty() => Ok(()),
                DType::F16 => update_narrow::<f16>(op, &updates),
                DType::BF16 => update_narrow::<bf16>(op, &updates),
                DType::F32 => update::<f32>(op, &updates),
                _ => update::<f64>(op, &updates),
            }?;
        }
        self.steps += 1;
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.params.lr = lr;
    }
}

impl AdamW {
    /// With candle's defaults, but for the rate.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> Result<Self> {
        Self::new(vars, ParamsAdamW { lr: learning_rate, ..ParamsAdamW::default() })
    }

    /// Its settings.
    pub fn params(&self) -> &ParamsAdamW {
        &self.params
    }

    /// Sets them for the steps to come.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.params = params;
    }
}

/// A variable and its moments, as warpsmith has them for one call.
type Lent<T> = (warpsmith::Tensor<T>, [warpsmith::Tensor<<T as warpsmith::Float>::Accumulator>; 2]);

/// Lends `update` each gradient, and what it changes.
fn with_lent<T: Float>(
    updates: &[(&State, &Tensor)],
    update: impl FnOnce(&warpsmith::Stream, Vec<warpsmith::View<T>>, &mut [Lent<T>]) -> warpsmith::Result<()>,
) -> Result<()> {
    let gradients = Vec::from_iter(updates.iter().map(|&(_, gradient)| gradient));
    let written = Vec::from_iter(
        updates.iter().flat_map(|(state, _)| state.moments.iter().chain([state.variable.as_tensor()])),
    );
    call_updating(OP, &gradients, &written, |call| {
        let (mut inputs, mut lent) = (Vec::new(), Vec::new());
        for (State { variable, moments: [m, v] }, gradient) in updates {
            inputs.push(call.input::<T>("gradient", gradient)?);
            lent.push((
                call.variable("weights", variable)?,
                [call.variable("m", m)?, call.variable("v", v)?],
            ));
        }
        Ok(update(
            call.stream,
            inputs.iter().map(|input| input.view()).collect::<warpsmith::Result<_>>()?,
            &mut lent,
        )?)
    })
}

fn update<T: Float + warpsmith::Float<Accumulator = T>>(
    op: warpsmith::AdamW,
    updates: &[(&State, &Tensor)],
) -> Result<()> {
    with_lent::<T>(updates, |stream, gradients, lent| {
        let all = gradients.into_iter().zip(lent);
        op.update_all(
            stream,
            all.fold(AdamWTensors::new(), |all, (gradient, (weights, [m, v]))| {
                all.include(gradient, weights, m, v)
            }),
        )
    })
}

/// No wide copy is kept, since it would miss a `Var::set`.
fn update_narrow<T: Float + warpsmith::Float<Accumulator = f32>>(
    op: warpsmith::AdamW,
    updates: &[(&State, &Tensor)],
) -> Result<()> {
    with_lent::<T>(updates, |stream, gradients, lent| {
        let widened = lent.iter().map(|(weights, _)| warpsmith::cast(stream, weights));
        let mut widened: Vec<warpsmith::Tensor<f32>> = widened.collect::<warpsmith::Result<_>>()?;
        let mut all = AdamWTensors::new();
        for ((gradient, wide), (weights, [m, v])) in gradients.into_iter().zip(&mut widened).zip(lent) {
            all = all.include_rounding(gradient, wide, m, v, weights);
        }
        op.update_all(stream, all)
    })
}
