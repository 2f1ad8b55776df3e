//! CUDA graphs. Building one by hand leaves no user's stream in capture mode for another thread's calls to upset.

use super::context::{Context, axes};
use super::handles::{Owned, Stream};
use super::module::Function;
use super::table::{Handle, KernelNode, LaunchAttribute, checked};
use crate::Result;
use crate::backend::Launch;
use std::mem::replace;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{self, null_mut};

/// CUDA 12.3, from which the kernels of a graph can overlap too.
const FIRST_WITH_EDGE_DATA: u32 = 12030;
/// `CUgraphEdgeData` for a programmatic edge from a kernel's trigger.
const OVERLAPPING_EDGE: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];
/// `CU_STREAM_CAPTURE_MODE_RELAXED`: a library may allocate as it enqueues, and no other thread is restricted.
const RELAXED_CAPTURE: u32 = 2;

/// A graph in the making, whose nodes run one after another, but for those [`beside`](Self::beside) them.
pub struct Chain {
    graph: Owned,
    /// What the next node waits for.
    last: Vec<Handle>,
    /// Whether that is one kernel, which the next may overlap.
    last_is_kernel: bool,
    /// The end of the second branch, until it is joined.
    last_beside: Vec<Handle>,
}

impl Chain {
    pub fn new(context: &'static Context) -> Result<Self> {
        // SAFETY: the call writes one handle.
        let create = |new: &mut _| unsafe { checked!(context.driver, cuGraphCreate(new, 0)) };
        let graph = Owned::create(context, create, context.driver.cuGraphDestroy)?;
        Ok(Self { graph, last: Vec::new(), last_is_kernel: false, last_beside: Vec::new() })
    }

    /// # Safety
    ///
    /// `function` is the launch's entry.
    pub unsafe fn push_kernel(&mut self, function: Function, launch: &Launch) -> Result<()> {
        let (driver, geometry) = (self.graph.context.driver, launch.geometry);
        let (mut node, mut args) = (null_mut(), launch.args.as_ptr());
        let kernel = KernelNode {
            function: function.handle,
            grid: axes(geometry.grid),
            block: axes(geometry.block),
            shared_bytes: geometry.shared_bytes,
            args: &raw mut args,
            extra: null_mut(),
        };
        // SAFETY: the calls write one handle, and copy the arguments that the function takes.
        unsafe {
            checked!(driver, cuGraphAddKernelNode(&mut node, self.graph.bound(), ptr::null(), 0, &kernel))?;
            if geometry.cluster > 1 {
                let LaunchAttribute { id, value } = LaunchAttribute::cluster(geometry.cluster);
                checked!(driver, cuGraphKernelNodeSetAttribute(node, id, &value))?;
            }
        }
        self.link(node, true)
    }

    /// Adds what `enqueue` puts on `stream`, which nothing else uses, as a child graph.
    pub fn push_captured(&mut self, stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let (context, driver, mut node) = (self.graph.context, self.graph.context.driver, null_mut());
        // SAFETY: the stream and the graphs are live, and the calls write one handle each.
        unsafe {
            checked!(driver, cuStreamBeginCapture_v2(stream.bound(), RELAXED_CAPTURE))?;
            // The capture must end whatever happens.
            let enqueued = catch_unwind(AssertUnwindSafe(enqueue));
            let end = |new: &mut _| checked!(driver, cuStreamEndCapture(stream.bound(), new));
            let child = Owned::create(context, end, driver.cuGraphDestroy);
            let child = enqueued.unwrap_or_else(|panic| resume_unwind(panic)).and(child)?;
            checked!(
                driver,
                cuGraphAddChildGraphNode(&mut node, self.graph.bound(), ptr::null(), 0, child.handle)
            )?;
        }
        self.link(node, false)
    }

    /// Has `push` add at least one node to the second branch, after all that there are.
    pub fn beside(&mut self, push: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (last, last_is_kernel) = (self.last.clone(), self.last_is_kernel);
        self.join();
        push(self)?;
        (self.last_beside, self.last_is_kernel) = (replace(&mut self.last, last), last_is_kernel);
        Ok(())
    }

    /// Has the next node wait for the second branch too.
    pub fn join(&mut self) {
        self.last.append(&mut self.last_beside);
        self.last_is_kernel = false;
    }

    fn link(&mut self, node: Handle, is_kernel: bool) -> Result<()> {
        let (context, graph) = (self.graph.context, self.graph.handle);
        let overlaps = is_kernel
            && self.last_is_kernel
            && context.overlaps_launches
            && context.version >= FIRST_WITH_EDGE_DATA;
        self.last_is_kernel = is_kernel;
        // SAFETY: both nodes are this graph's.
        replace(&mut self.last, vec![node]).iter().try_for_each(|last| unsafe {
            match overlaps {
                true => checked!(
                    context.driver,
                    cuGraphAddDependencies_v2(graph, last, &node, &OVERLAPPING_EDGE, 1)
                ),
                false => checked!(context.driver, cuGraphAddDependencies(graph, last, &node, 1)),
            }
        })
    }

    pub fn instantiate(self) -> Result<Graph> {
        let Owned { context, handle, .. } = self.graph;
        // SAFETY: the graph is live, and the call writes one handle.
        let create =
            |new: &mut _| unsafe { checked!(context.driver, cuGraphInstantiateWithFlags(new, handle, 0)) };
        Owned::create(context, create, context.driver.cuGraphExecDestroy).map(Graph)
    }
}

pub struct Graph(Owned);

impl Graph {
    /// # Safety
    ///
    /// The addresses in the kernels' arguments stay valid while they run.
    pub unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { checked!(self.0.context.driver, cuGraphLaunch(self.0.handle, stream.bound())) }
    }
}
