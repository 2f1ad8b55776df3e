//! A second branch in a graph, for work that leaves most of the GPU idle.

use crate::backend::Step;
use crate::memory::{Access, Storage, Touched};
use crate::{Result, Stream};
use std::mem::{replace, take};
use std::ops::Range;
use std::sync::Arc;

/// What a capture has put on its second branch since the first one last waited for that.
#[derive(Default)]
pub struct Beside {
    /// Holding a temporary keeps its memory from the next one.
    touched: Vec<(Arc<Storage>, Touched)>,
    is_open: bool,
    has_conflict: bool,
}

impl Beside {
    pub fn touch(&mut self, storage: &Arc<Storage>, elements: Range<usize>, access: Access) {
        let touched = Touched::default().with(elements, access);
        if self.is_open {
            return self.touched.push((storage.clone(), touched));
        }
        self.has_conflict |= self
            .touched
            .iter()
            .any(|(other, its)| Arc::ptr_eq(other, storage) && its.conflicts_with(&touched));
    }

    /// The step that must come before those of the call that is ending, if there is one.
    pub fn join(&mut self) -> Option<Step> {
        (!self.is_open && take(&mut self.has_conflict)).then(|| {
            self.touched.clear();
            Step::Join
        })
    }
}

impl Stream {
    /// In a capture, lets later calls run beside those that `calls` makes, as a backward pass does beside the sums of its
    /// gradients over several GPUs. Anywhere else it only calls them.
    ///
    /// They follow all earlier calls. The first later one that conflicts with any of them waits for all, so no result
    /// changes. A view counts from its first element to its last. The CPU executor runs them as late as that allows.
    ///
    /// ```
    /// # use warpsmith_runtime::*;
    /// let stream = Device::cpu().stream()?;
    /// let mut x = stream.zeros::<f32>([2])?;
    /// let (graph, y) = stream.capture(|| {
    ///     stream.beside(|| fill(&stream, 1.0, x.view_mut().slice(0, ..1)?))?;
    ///     fill(&stream, 2.0, x.view_mut().slice(0, 1..)?)?; // does not wait
    ///     copy(&stream, &x) // waits
    /// })?;
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&y)?, [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn beside<R>(&self, calls: impl FnOnce() -> Result<R>) -> Result<R> {
        /// Moves the steps from `first` on to the branch, after an error or a panic too.
        struct Close<'a> {
            stream: &'a Stream,
            first: usize,
        }
        impl Drop for Close<'_> {
            fn drop(&mut self) {
                let Some(recording) = &mut *self.stream.recording.borrow_mut() else { return };
                recording.memory.iter_mut().for_each(|graph| graph.beside.is_open = false);
                let steps = recording.steps.split_off(self.first);
                recording.steps.extend((!steps.is_empty()).then_some(Step::Beside(steps)));
            }
        }

        let first = self.recording("beside")?.as_mut().and_then(|recording| {
            let was_open = replace(&mut recording.memory.as_mut()?.beside.is_open, true);
            (!was_open).then_some(recording.steps.len())
        });
        let _close = first.map(|first| Close { stream: self, first });
        calls()
    }
}
