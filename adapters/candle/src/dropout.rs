//! Both passes of dropout, and the sequence that its masks come from.

use crate::bridge::{Float, Output, call, with_float};
use candle_core::{Device, Result, Tensor};
use std::sync::{Mutex, PoisonError};
use warpsmith::{Dropout, Philox};

const OP: &str = "dropout";

/// One for the process, so that threads do not repeat each other's masks.
static MASKS: Mutex<Masks> = Mutex::new(Masks { seed: None, drawn: 0 });

struct Masks {
    seed: Option<u64>,
    drawn: u64,
}

/// Starts [`dropout`](crate::ops::dropout)'s masks afresh from `seed`, for every thread and device.
///
/// The mask of the `n`-th call after this depends on `seed`, `n`, the probability and the number of elements alone.
/// Until the first call of this, the seed is the one that candle has for a CUDA device, and 0 on the CPU.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// use warpsmith_candle::{ops::dropout, set_seed};
///
/// let x = Tensor::ones(64, DType::F32, &Device::Cpu)?;
/// set_seed(42);
/// let first = dropout(&x, 0.5)?.to_vec1::<f32>()?;
/// assert_ne!(dropout(&x, 0.5)?.to_vec1::<f32>()?, first);
/// set_seed(42);
/// assert_eq!(dropout(&x, 0.5)?.to_vec1::<f32>()?, first);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn set_seed(seed: u64) {
    *MASKS.lock().unwrap_or_else(PoisonError::into_inner) = Masks { seed: Some(seed), drawn: 0 };
}

/// Dropout with the next mask.
pub fn draw(p: f64, device: &Device) -> Result<Dropout> {
    let mut masks = MASKS.lock().unwrap_or_else(PoisonError::into_inner);
    let seed = match masks.seed {
        Some(seed) => seed,
        None if device.is_cuda() => device.get_current_seed()?,
        None => 0,
    };
    let philox = Philox::new(seed, masks.drawn);
    masks.drawn += 1;
    Ok(Dropout::new(p, philox))
}

pub fn apply(x: &Tensor, p: f64) -> Result<Tensor> {
    with_float!(OP, "x", x, |T| forward::<T>(x, p))
}

fn forward<T: Float>(x: &Tensor, p: f64) -> Result<Tensor> {
    let dropout = draw(p, x.device())?;
    let y = masked::<T>(&dropout, x)?;
    y.track(OP, &[x], move |_, dy| Ok(vec![Some(masked::<T>(&dropout, dy)?.finish())]))
}

/// Either pass, since the gradient is masked and scaled just as the input was.
fn masked<T: Float>(dropout: &Dropout, x: &Tensor) -> Result<Output<T>> {
    let mut y = Output::like(OP, x)?;
    call(OP, &[x], |call| {
        Ok(dropout.forward_into(call.stream, call.input("x", x)?.view()?, &mut call.output(&mut y)?)?)
    })?;
    Ok(y)
}
