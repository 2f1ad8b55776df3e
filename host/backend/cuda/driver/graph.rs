//! CUDA graphs. Building one by hand leaves no stream in capture mode for another thread's calls to upset.

use super::context::{Context, Function};
use super::handles::{Owned, Stream};
use super::table::{KernelNode, LaunchAttribute, checked};
use crate::Result;
use crate::backend::Launch;
use std::ptr::{self, null_mut};

/// CUDA 12.3, from which the kernels of a graph can overlap too.
const FIRST_WITH_EDGE_DATA: u32 = 12030;
/// `CUgraphEdgeData` for a programmatic edge from a kernel's trigger.
const OVERLAPPING_EDGE: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];

pub struct Graph(Owned);

impl Graph {
    /// A chain of kernel nodes.
    ///
    /// # Safety
    ///
    /// Each function is its launch's entry.
    pub unsafe fn chain(context: &'static Context, launches: &[(Function, &Launch)]) -> Result<Self> {
        let driver = context.driver;
        let overlaps = context.overlaps_launches && context.version >= FIRST_WITH_EDGE_DATA;
        // SAFETY: the calls write handles, and copy the arguments that each function takes.
        unsafe {
            let graph =
                Owned::create(context, |new| checked!(driver, cuGraphCreate(new, 0)), driver.cuGraphDestroy)?;
            let mut last = null_mut();
            for &(function, launch) in launches {
                let (geometry, before, mut args) = (launch.geometry, last, launch.args());
                let kernel = KernelNode {
                    function: function.handle,
                    grid: [geometry.blocks, 1, 1],
                    block: [geometry.threads, 1, 1],
                    shared_bytes: geometry.shared_bytes,
                    args: &raw mut args,
                    extra: null_mut(),
                };
                checked!(driver, cuGraphAddKernelNode(&mut last, graph.handle, ptr::null(), 0, &kernel))?;
                match overlaps {
                    _ if before.is_null() => {}
                    true => checked!(
                        driver,
                        cuGraphAddDependencies_v2(graph.handle, &before, &last, &OVERLAPPING_EDGE, 1)
                    )?,
                    false => checked!(driver, cuGraphAddDependencies(graph.handle, &before, &last, 1))?,
                }
                if geometry.cluster > 1 {
                    let LaunchAttribute { id, value } = LaunchAttribute::cluster(geometry.cluster);
                    checked!(driver, cuGraphKernelNodeSetAttribute(last, id, &value))?;
                }
            }
            let instantiate =
                |new: &mut _| checked!(driver, cuGraphInstantiateWithFlags(new, graph.handle, 0));
            Owned::create(context, instantiate, driver.cuGraphExecDestroy).map(Self)
        }
    }

    /// # Safety
    ///
    /// The addresses in the kernels' arguments stay valid while they run.
    pub unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { checked!(self.0.context.driver, cuGraphLaunch(self.0.handle, stream.bound())) }
    }
}
