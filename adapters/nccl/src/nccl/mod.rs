//! NCCL's communicator. None of its calls blocks, so that it can be aborted when a rank fails: that frees it, and so needs all
//! other calls to have returned.

mod library;

use crate::mesh::{Channel, Mesh, State};
use crate::transfer::Transfer;
use crate::{Failure, lock};
use library::{BYTE, Comm, Config, Library, SUCCESS, UniqueId, reduction};
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{env, ptr};
use warpsmith::Device;

/// How often the watchdog looks for a failure.
const WATCH: Duration = Duration::from_millis(50);
/// An abort stops the transfers at once, but returns only when every graph that has one is gone.
const ABORT: Duration = Duration::from_secs(2);

pub struct Nccl(Arc<Watched>);

struct Watched {
    library: &'static Library,
    state: Arc<State>,
    /// `None` once it is aborted or destroyed.
    comm: Mutex<Option<Handle>>,
    aborting: Mutex<Option<JoinHandle<()>>>,
}

struct Handle(Comm);

// SAFETY: any thread may use a communicator, one at a time.
unsafe impl Send for Handle {}

impl Nccl {
    pub fn new(device: &Device, mesh: &Mesh) -> Result<Self, Failure> {
        expect_one_gpu(device)?;
        let (library, state, mut id) = (Library::installed()?, mesh.state().clone(), UniqueId([0; _]));
        // NCCL takes the GPU whose context is current, which any call on a stream sees to.
        device.stream().map_err(|error| error.to_string())?.raw_handle();
        if mesh.rank() == 0 {
            // SAFETY: the call writes one id.
            library.is_done(unsafe { (library.ncclGetUniqueId)(&mut id) })?;
        }
        id.0 = mesh.gather(Channel::Host, &id.0)?[0][..].try_into().map_err(|_| "rank 0 sent no id")?;

        let (mut comm, mut config, [rank, size]) =
            (ptr::null_mut(), Config::NON_BLOCKING, [mesh.rank(), mesh.size()].map(|it| it as c_int));
        // SAFETY: the call writes one handle, and the config is as long as it says.
        let status = unsafe { (library.ncclCommInitRankConfig)(&mut comm, size, id, rank, &mut config) };
        library.is_done(status)?;
        let nccl = Self(Arc::new(Watched {
            library,
            state,
            comm: Some(Handle(comm)).into(),
            aborting: None.into(),
        }));
        nccl.0.call(Some("start"), |_| SUCCESS)?;

        let watched = Arc::downgrade(&nccl.0);
        let watch = move || {
            while watched.upgrade().is_some_and(|watched| watched.call(None, |_| SUCCESS).is_ok()) {
                thread::sleep(WATCH);
            }
        };
        thread::Builder::new().spawn(watch).map_err(|error| error.to_string())?;
        Ok(nccl)
    }

    /// # Safety
    ///
    /// The buffers are on the device of `stream`, and stay valid and free of races until that is past the transfer.
    pub unsafe fn enqueue(&self, transfer: Transfer, stream: *mut c_void) -> Result<(), Failure> {
        let nccl = self.0.library;
        // SAFETY: the caller's promise, and each count is that of its buffers.
        self.0.call(None, |comm| unsafe {
            match transfer {
                Transfer::AllReduce(reduce, x, y) => {
                    let [dtype, op] = reduction(x.dtype, reduce);
                    (nccl.ncclAllReduce)(x.pointer(), y.pointer(), y.len, dtype, op, comm, stream)
                }
                Transfer::ReduceScatter(reduce, x, y) => {
                    let [dtype, op] = reduction(x.dtype, reduce);
                    (nccl.ncclReduceScatter)(x.pointer(), y.pointer(), y.len, dtype, op, comm, stream)
                }
                Transfer::AllGather(x, y) => {
                    (nccl.ncclAllGather)(x.pointer(), y.pointer(), x.bytes(), BYTE, comm, stream)
                }
                Transfer::Broadcast { root, buffer: x } => (nccl.ncclBroadcast)(
                    x.pointer(),
                    x.pointer(),
                    x.bytes(),
                    BYTE,
                    root as c_int,
                    comm,
                    stream,
                ),
                Transfer::Exchange { sent, received } => {
                    let started = (nccl.ncclGroupStart)();
                    let [sent, received] =
                        [(nccl.ncclSend, sent), (nccl.ncclRecv, received)].map(|(call, side)| {
                            side.map_or(SUCCESS, |(x, peer)| {
                                call(x.pointer(), x.bytes(), BYTE, peer as c_int, comm, stream)
                            })
                        });
                    let ended = (nccl.ncclGroupEnd)();
                    [started, sent, received]
                        .into_iter()
                        .find(|&status| nccl.is_done(status).is_err())
                        .unwrap_or(ended)
                }
            }
        })
    }
}

impl Watched {
    /// Makes a `call`, and waits until NCCL has carried it out. One whose purpose is `timed` has the timeout for that. Any failure
    /// aborts the communicator.
    fn call(&self, timed: Option<&str>, call: impl FnOnce(Comm) -> c_int) -> Result<(), Failure> {
        let (nccl, state, mut held, start) = (self.library, &self.state, lock(&self.comm), Instant::now());
        let Some(Handle(comm)) = *held else { return Err(state.check().err().unwrap_or_default()) };
        let is_done = || {
            if let Some(purpose) = timed.filter(|_| start.elapsed() > state.timeout) {
                return Err(format!(
                    "NCCL did not {purpose} within {:?}; NCCL_DEBUG=INFO may say why",
                    state.timeout
                ));
            }
            let mut status = SUCCESS;
            // SAFETY: the communicator lives while it is held, and the call writes one status.
            nccl.is_done(unsafe { (nccl.ncclCommGetAsyncError)(comm, &mut status) })?;
            nccl.is_done(status)
        };
        let outcome = state.check().and_then(|()| {
            nccl.is_done(call(comm)).map_err(|reason| state.fail_here(&reason))?;
            state.poll(is_done)
        });
        if let Some(handle) = held.take_if(|_| outcome.is_err()) {
            *lock(&self.aborting) = Some(thread::spawn(move || handle.abort(nccl)));
            self.wait_for_abort();
        }
        outcome
    }

    fn wait_for_abort(&self) {
        let (start, aborting) = (Instant::now(), lock(&self.aborting));
        while aborting.as_ref().is_some_and(|thread| !thread.is_finished()) && start.elapsed() < ABORT {
            thread::sleep(WATCH);
        }
    }
}

impl Handle {
    fn abort(self, nccl: &Library) {
        // SAFETY: this is the last use of the communicator.
        unsafe { (nccl.ncclCommAbort)(self.0) };
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        let Watched { library: nccl, state, comm, .. } = &*self.0;
        if thread::panicking() {
            state.fail_here("it panicked");
        }
        // SAFETY: the communicator is live. Every graph that has its work held this, and is gone.
        _ = self.0.call(Some("finish"), |comm| unsafe { (nccl.ncclCommFinalize)(comm) });
        if let Some(Handle(comm)) = lock(comm).take() {
            // SAFETY: its work is done, and this is its last use.
            unsafe { (nccl.ncclCommDestroy)(comm) };
        }
        self.0.wait_for_abort();
    }
}

/// Between the GPUs of one process NCCL reaches into the caller's buffers, which the driver's pool shows to one GPU alone.
fn expect_one_gpu(device: &Device) -> Result<(), Failure> {
    const VARIABLE: &str = "NCCL_P2P_DIRECT_DISABLE";
    static FIRST: Mutex<Option<Option<usize>>> = Mutex::new(None);
    let is_first = *lock(&FIRST).get_or_insert(device.ordinal()) == device.ordinal();
    match is_first || env::var_os(VARIABLE).is_some_and(|value| value == "1") {
        true => Ok(()),
        false => Err(format!("this process has ranks on two GPUs: give each a process, or set {VARIABLE}=1")),
    }
}
