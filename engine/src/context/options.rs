//! The options that every tx operation has.

/// Their methods, for a builder with a field `options`.
macro_rules! tx_options {
    () => {
        /// A value of the caller's, returned in the completion.
        #[inline]
        pub fn user(mut self, user: u64) -> Self {
            self.options.user = user;
            self
        }

        /// What the completion promises, instead of the context's default. A read or a fetching
        /// atomic always completes when its result has arrived.
        #[inline]
        pub fn level(mut self, level: $crate::Level) -> Self {
            self.options.level = level;
            self
        }

        /// Starts this operation, and later ones on its link, only when the earlier ones on that
        /// link have taken effect at the target. Its completion so lifts them to its own level.
        #[inline]
        pub fn fence(mut self) -> Self {
            self.options.fence = true;
            self
        }

        /// A [`fence`](Self::fence) that also waits until earlier long messages on its link have been
        /// received. A peer that never posts their receives holds up the link.
        #[inline]
        pub fn strict_fence(mut self) -> Self {
            (self.options.fence, self.options.is_strict) = (true, true);
            self
        }

        /// Gives no completion unless it fails. Its buffer is dropped, and so goes back to its pool.
        #[inline]
        pub fn silent(mut self) -> Self {
            self.options.silent = true;
            self
        }

        /// Adds one to `counter` when it completes, or to the counter's errors if it fails.
        #[inline]
        pub fn count(mut self, counter: &$crate::Counter) -> Self {
            self.options.counter = Some(counter.clone());
            self
        }

        /// Lets the operation wait for the next `poll` or `submit` even on an idle link, so that
        /// several share a doorbell or a system call.
        #[inline]
        pub fn batch(mut self) -> Self {
            self.options.batch = true;
            self
        }
    };
}
pub(super) use tx_options;
