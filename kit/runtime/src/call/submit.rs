//! The end of a call, where its work goes to the device or into a recording.

use super::Call;
use crate::Result;
use crate::backend::Step;
use std::sync::PoisonError;

impl Call<'_> {
    /// # Safety
    ///
    /// The step keeps to this call's operands, and to host memory that lasts as long as the step may run.
    pub(crate) unsafe fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    /// Copies what has been staged to its outputs, from the last back to the one at `first`.
    pub(super) fn write_back(&mut self, first: usize) -> Result<()> {
        self.write_backs
            .split_off(first)
            .iter()
            .rev()
            .try_for_each(|(dense, output)| self.copy(dense, output))
    }

    pub(super) fn submit(&mut self) -> Result<()> {
        self.write_back(0)?;
        if let Some(recording) = &mut self.recording {
            recording.steps.extend(recording.memory.as_mut().and_then(|graph| graph.beside.join()));
            recording.steps.append(&mut self.steps);
            recording.claims.append(&mut self.claims);
            return Ok(());
        }
        if self.uses.is_empty() && self.steps.is_empty() {
            return Ok(());
        }
        // Before the lock, where a compile would hold up every other thread's replay.
        self.steps.iter().filter_map(Step::entry).try_for_each(|entry| self.device.backend.load(entry))?;
        let _no_replay = self.device.enqueuing.read().unwrap_or_else(PoisonError::into_inner);
        let (timeline, queue) = (&self.stream.timeline, &*self.stream.timeline.queue);
        self.uses.iter().try_for_each(|(storage, access)| storage.uses.add(timeline, *access))?;
        queue.check_order(&self.claims)?;
        // SAFETY: whoever added a step vouched that it keeps to the operands, which are ordered, and outlive it.
        self.steps.iter().try_for_each(|step| unsafe { step.enqueue(queue) })
    }
}
