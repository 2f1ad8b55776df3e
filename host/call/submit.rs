//! The end of a call, where its work goes to the device or into a recording.

use super::{Call, Operand};
use crate::Result;
use crate::backend::Launch;
use std::mem::take;
use std::sync::PoisonError;

pub(super) enum Step {
    Launch(Launch),
    Upload(*const [u8], u64),
    Download(u64, *mut [u8]),
}

impl Call<'_> {
    /// Overwrites `to` with `data`.
    ///
    /// # Safety
    ///
    /// `to` is a dense output of this call with as many bytes, and `data` is borrowed until the call ends.
    pub unsafe fn upload(&mut self, data: *const [u8], to: &Operand) {
        self.steps.push(Step::Upload(data, to.address()));
    }

    /// Overwrites `data` with `from`.
    ///
    /// # Safety
    ///
    /// `from` is a dense operand of this call with as many bytes, and `data` is borrowed alone until the call ends.
    pub unsafe fn download(&mut self, from: &Operand, data: *mut [u8]) {
        self.steps.push(Step::Download(from.address(), data));
    }

    pub(super) fn submit(&mut self) -> Result<()> {
        if let Some(recording) = &mut self.recording {
            recording.launches.extend(take(&mut self.steps).into_iter().map(|step| match step {
                Step::Launch(launch) => launch,
                _ => unreachable!("a recording stream refuses transfers"),
            }));
            recording.claims.append(&mut self.claims);
            return Ok(());
        }
        if self.uses.is_empty() && self.steps.is_empty() {
            return Ok(());
        }
        // Before the lock, where a compile would hold up every other thread's replay.
        for step in &self.steps {
            if let Step::Launch(launch) = step {
                self.device.backend.load(launch.entry)?;
            }
        }
        let _no_replay = self.device.enqueuing.read().unwrap_or_else(PoisonError::into_inner);
        let (timeline, queue) = (&self.stream.timeline, &self.stream.timeline.queue);
        self.uses.iter().try_for_each(|(storage, access)| storage.uses.add(timeline, *access))?;
        queue.check_order(&self.claims)?;
        // SAFETY: whoever added a step vouched that it keeps to the operands, which are ordered, and outlive it.
        self.steps.iter().try_for_each(|step| unsafe {
            match *step {
                Step::Launch(ref launch) => queue.launch(launch),
                Step::Upload(data, to) => queue.upload(&*data, to),
                Step::Download(from, data) => queue.download(from, &mut *data),
            }
        })
    }
}
