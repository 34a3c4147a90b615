//! The context of a thread: the modes that it is in.
//!
//! A mode is a value that changes what the thread's calls do, as a scope or autocast does. The thread holds at most one of each
//! type. The module that gives a mode its meaning also defines the type; search for `impl Mode for` to list them all.
//!
//! Facts about a single call, such as its [`Label`](crate::trace::Label), are arguments and never modes.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;

pub(crate) trait Mode: Any {}

thread_local!(static MODES: RefCell<Vec<(TypeId, Rc<dyn Any>)>> = const { RefCell::new(Vec::new()) });

/// This thread's mode of type `M`. A thread that is exiting has none.
#[inline]
pub(crate) fn current<M: Mode>() -> Option<Rc<M>> {
    let find = |modes: &RefCell<Vec<(TypeId, Rc<dyn Any>)>>| {
        modes.borrow().iter().find(|(id, _)| *id == TypeId::of::<M>()).map(|(_, mode)| mode.clone())
    };
    MODES.try_with(find).ok()??.downcast().ok()
}

/// Puts this thread in `mode` until the guard is dropped.
pub(crate) fn enter<M: Mode>(mode: M) -> Guard<M> {
    let mode = Rc::new(mode);
    Guard { outer: replace(Some(mode.clone())), mode }
}

/// Sets or clears a mode that no scope of the program encloses, and returns the previous one.
pub(crate) fn replace<M: Mode>(mode: Option<Rc<M>>) -> Option<Rc<M>> {
    let swap = |modes: &RefCell<Vec<(TypeId, Rc<dyn Any>)>>| {
        let mut modes = modes.borrow_mut();
        let previous = modes.iter().position(|(id, _)| *id == TypeId::of::<M>()).map(|at| modes.swap_remove(at).1);
        modes.extend(mode.map(|mode| (TypeId::of::<M>(), mode as Rc<dyn Any>)));
        previous
    };
    MODES.try_with(swap).ok()??.downcast().ok()
}

/// The modes that a thread was in at one moment.
pub(crate) struct Snapshot(Vec<(TypeId, Rc<dyn Any>)>);

impl Snapshot {
    pub(crate) fn current() -> Self {
        Self(MODES.with_borrow(Vec::clone))
    }

    /// Runs `f` in these modes and no others.
    pub(crate) fn run<T>(&self, f: impl FnOnce() -> T) -> T {
        let _restore = scopeguard::guard(MODES.replace(self.0.clone()), |modes| drop(MODES.replace(modes)));
        f()
    }
}

/// Gives access to a mode, and restores the outer one when it is dropped, also by a panic.
#[must_use]
pub(crate) struct Guard<M: Mode> {
    mode: Rc<M>,
    outer: Option<Rc<M>>,
}

impl<M: Mode> Deref for Guard<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.mode
    }
}

impl<M: Mode> Drop for Guard<M> {
    fn drop(&mut self) {
        replace(self.outer.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Depth(u32);
    struct Other;
    impl Mode for Depth {}
    impl Mode for Other {}

    #[test]
    fn a_panic_restores_the_outer_modes() {
        let depth = || current::<Depth>().map(|it| it.0);
        let outer = enter(Depth(1));
        let unwound = std::panic::catch_unwind(|| {
            let _guards = (enter(Other), enter(Depth(2)));
            assert_eq!(depth(), Some(2));
            std::panic::resume_unwind(Box::new("on purpose"));
        });
        assert_eq!(unwound.unwrap_err().downcast_ref(), Some(&"on purpose"));
        assert_eq!((depth(), current::<Other>().is_some()), (Some(1), false));
        drop(outer);
        assert_eq!(depth(), None);
    }
}
