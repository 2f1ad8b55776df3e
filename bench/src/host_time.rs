//! The host's time to enqueue a call, beside the driver's time to launch an empty kernel.

use crate::protocol::Contender;
use crate::workloads::Workload;
use anyhow::Result;
use std::collections::BTreeMap;
use std::time::Instant;
use warpsmith::Stream;

/// Enqueues this many launches, waits for them, and returns the host's seconds for each.
type Batch = Box<dyn FnMut(usize) -> Result<f64>>;

/// The seconds for one call in each batch. The contenders take turns, after a batch each to warm up.
pub fn measure(
    stream: &Stream,
    workload: &mut Workload,
    gpu: Option<usize>,
    calls: usize,
    batches: usize,
) -> Result<BTreeMap<Contender, Vec<f64>>> {
    let mut bare = gpu.map(bare_launches).transpose()?;
    let mut samples = BTreeMap::<_, Vec<_>>::new();
    for _ in 0..=batches {
        samples.entry(Contender::Ours).or_default().push(time_each(calls, || Ok(workload.call(stream)?))?);
        stream.synchronize()?;
        if let Some(batch) = &mut bare {
            samples.entry(Contender::Launch).or_default().push(batch(calls)?);
        }
    }
    Ok(samples.into_iter().map(|(contender, seconds)| (contender, seconds[1..].to_vec())).collect())
}

fn time_each(calls: usize, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..calls).try_for_each(|_| call())?;
    Ok(start.elapsed().as_secs_f64() / calls as f64)
}

#[cfg(feature = "cuda")]
fn bare_launches(ordinal: usize) -> Result<Batch> {
    use cust::prelude::{Context, Device, Module, Stream, StreamFlags};
    const EMPTY: &str = ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry empty() { ret; }\n";

    let context = Context::new(Device::get_device(ordinal as u32)?)?;
    // In the order that they are dropped in.
    let driver = (Stream::new(StreamFlags::NON_BLOCKING, None)?, Module::from_ptx(EMPTY, &[])?, context);
    Ok(Box::new(move |calls| {
        let (stream, module, _) = &driver;
        let empty = module.get_function("empty")?;
        // SAFETY: the kernel takes no arguments, and does nothing.
        let seconds = time_each(calls, || Ok(unsafe { stream.launch(&empty, 1, 32, 0, &[]) }?))?;
        stream.synchronize()?;
        Ok(seconds)
    }))
}

#[cfg(not(feature = "cuda"))]
fn bare_launches(_: usize) -> Result<Batch> {
    Err(warpsmith::Error::CudaNotBuilt.into())
}
