//! Keeps a panic from spreading, through a lock or into the executor.

use std::{
    any::Any,
    mem,
    ops::Deref,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Mutex, MutexGuard, PoisonError},
};

/// Locks `mutex`, poisoned or not. Destructors lock too, and a second panic there would abort the process.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs code of the user's that has no caller to fail, such as a waker. The panic hook reports a panic, and it ends here.
#[inline]
pub fn contain(users_code: impl FnOnce()) {
    catch_unwind(AssertUnwindSafe(users_code)).unwrap_or_else(drop_panic);
}

/// The value is the user's, so dropping it may panic too.
#[cold]
pub fn drop_panic(panic: Box<dyn Any + Send>) {
    catch_unwind(AssertUnwindSafe(|| drop(panic))).unwrap_or_else(mem::forget);
}

/// A value of the user's, whose destructor any thread of the executor may run.
pub struct Contained<T>(Option<T>);

impl<T> Contained<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T> Deref for Contained<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("held until dropped")
    }
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Contained<T> {
    fn as_ref(&self) -> &[u8] {
        (**self).as_ref()
    }
}

impl<T> Drop for Contained<T> {
    fn drop(&mut self) {
        contain(|| drop(self.0.take()));
    }
}
