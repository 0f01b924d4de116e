//! Cleaning up after a future that may be dropped at any wait.

/// Calls a function with its value when it is dropped, unless the value has been claimed.
pub struct OnDrop<T>(Option<T>, fn(T));

impl<T> OnDrop<T> {
    pub fn new(value: T, unclaimed: fn(T)) -> Self {
        Self(Some(value), unclaimed)
    }

    pub fn get(&self) -> &T {
        self.0.as_ref().expect("held until claimed")
    }

    pub fn claim(mut self) -> T {
        self.0.take().expect("held until claimed")
    }
}

impl<T> Drop for OnDrop<T> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(self.1);
    }
}
