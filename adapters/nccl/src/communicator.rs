//! A rank's connection to the others, and how it learns that one has failed.

use crate::mesh::{Channel, Mesh};
use crate::nccl::Nccl;
use crate::transfer::Transfer;
use crate::{World, host};
use std::fmt::{self, Display};
use std::sync::Arc;
use warpsmith::kit::Call;
use warpsmith::{Device, Error, Result, Stream};

/// One rank's connection to the others.
///
/// All ranks make the same collective calls in the same order, with the same shapes and types. Each call is enqueued on its
/// stream, is ordered against other streams as any op is, and can be captured. [`Stream::beside`] lets a graph go on meanwhile.
///
/// If a rank dies, or stays silent for the world's [timeout](World::timeout), the others' transfers end with unspecified results.
/// So wait with [`synchronize`](Self::synchronize), which then fails, before you use one. A rank that is only slow is waited for.
///
/// The connection lasts until this and every graph that has its calls are dropped. That waits for the other ranks to drop
/// theirs, for at most the timeout.
pub struct Communicator {
    pub(crate) device: Device,
    shared: Arc<Shared>,
}

struct Shared {
    /// `None` on the CPU executor. It goes first, while the mesh can still tell of a failure.
    nccl: Option<Nccl>,
    mesh: Mesh,
}

impl Communicator {
    /// Waits for all ranks of the `world` to come, each with a GPU of its own or all with the CPU executor.
    ///
    /// # Errors
    ///
    /// If one does not come in time, or if NCCL 2.14 or later is not among the system's libraries.
    pub fn new(device: &Device, world: &World) -> Result<Self> {
        let connect = || {
            let mesh = Mesh::join(world)?;
            let kinds = mesh.gather(Channel::Host, &[device.is_gpu().into()])?;
            if kinds.iter().any(|kind| *kind != kinds[0]) {
                return Err("some ranks have a GPU, and others the CPU executor".into());
            }
            let nccl = device.is_gpu().then(|| Nccl::new(device, &mesh)).transpose();
            Ok::<_, String>(Shared { nccl: nccl.map_err(|failure| mesh.state().fail_here(&failure))?, mesh })
        };
        let shared = connect().map_err(|failure| Error::foreign("Communicator", failure))?;
        Ok(Self { device: device.clone(), shared: shared.into() })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.shared.mesh.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.shared.mesh.size()
    }

    /// As [`Stream::synchronize`].
    ///
    /// # Errors
    ///
    /// Also if a rank has failed, or if one has left and the work is still not done after the timeout.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        let (end, state) = (stream.record_event()?, self.shared.mesh.state());
        let waited = state.poll(|| end.is_reached().map_err(|error| error.to_string()));
        waited.and_then(|()| state.check()).map_err(|failure| Error::foreign("synchronize", failure))?;
        stream.synchronize()
    }

    /// Every rank's `bytes`, from host to host, once all have made this call. That may take as long as they live.
    pub fn share(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.shared.mesh.gather(Channel::Host, bytes).map_err(|failure| Error::foreign("share", failure))
    }

    /// Ends all ranks' transfers now. Their errors give the `reason`. A panic that drops the communicator does the same.
    pub fn abort(&self, reason: impl Display) {
        self.shared.mesh.state().fail_here(&reason.to_string());
    }

    /// # Safety
    ///
    /// The buffers are dense operands of the call, of the lengths that the transfer needs, and outputs where it writes.
    pub(crate) unsafe fn enqueue(&self, call: &mut Call, transfer: Transfer) {
        let shared = self.shared.clone();
        // SAFETY: the caller's promise. NCCL keeps to the stream, and on the CPU executor the buffers are the host's.
        unsafe {
            call.enqueue(move |stream| match &shared.nccl {
                Some(nccl) => nccl.enqueue(transfer, stream),
                None => host::run(&shared.mesh, transfer),
            });
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {}, {})", self.rank(), self.size(), self.device)
    }
}
