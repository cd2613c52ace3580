//! Where datagrams leave and arrive.

/// One context's datagram port. A datagram may be lost, doubled or overtaken, but arrives whole.
pub trait Port {
    /// Where a datagram goes.
    type Address;

    /// Queues a datagram of `len` bytes, from 1 to the path's MTU, for the caller to fill. `None` means
    /// that there is no room until a later [`receive`](Self::receive).
    fn packet(&mut self, to: &mut Self::Address, len: usize) -> Option<&mut [u8]>;

    /// Starts what is queued.
    fn ring(&mut self);

    /// Passes on a bounded number of the datagrams that have arrived, and returns whether those were
    /// all. After an error, which says what failed, anything in flight is lost; the port then works
    /// again if it can.
    fn receive(&mut self, deliver: impl FnMut(&[u8])) -> Result<bool, String>;

    /// Lets go of an address, once the datagrams that were queued for it have left.
    fn retire(&mut self, address: Self::Address);
}
