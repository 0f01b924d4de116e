//! A value that is only carried.

/// Is `Send`, `Sync` and `Unpin` whatever `T` is, so that generic code need not ask that of an operation's result.
pub struct SendCell<T>(T);

// SAFETY: one is made only of a value that is `Send`.
unsafe impl<T> Send for SendCell<T> {}
// SAFETY: a shared reference to it reaches nothing.
unsafe impl<T> Sync for SendCell<T> {}

impl<T> Unpin for SendCell<T> {}

impl<T> SendCell<T> {
    #[inline]
    pub fn new(value: T) -> Self
    where
        T: Send,
    {
        Self(value)
    }

    #[inline]
    pub fn open(self) -> T {
        self.0
    }
}
