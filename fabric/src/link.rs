//! The names by which the core and a transport refer to peers, links and transfers.

/// Declares a typed index, so that one table's keys cannot be used on another.
macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(u32);

        impl $name {
            #[inline]
            pub(crate) fn new(index: usize) -> Self {
                Self(index as u32)
            }

            /// The position in its table: small, dense, and reused once released.
            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

id! {
    /// A peer of one endpoint. It stays valid while the transport has a link to it.
    PeerId
}

id! {
    /// A transfer that a transport holds, until it calls [`finish`](crate::transport::Core::finish).
    TransferId
}

/// An endpoint of a domain. No other endpoint of that domain ever has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointId(pub u64);

/// Which half of a routed endpoint a link belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Within this host.
    Local,
    /// Over the network.
    Network,
}

impl Reach {
    pub(crate) const ALL: [Self; 2] = [Self::Local, Self::Network];
}

/// A transport's name for its way to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// Which transport.
    pub reach: Reach,
    /// The transport's own number for it.
    pub index: u32,
}

impl Link {
    /// No link yet. See [`connect`](crate::transport::Transport::connect).
    pub const DEFERRED: Self = Self { reach: Reach::Local, index: u32::MAX };
    /// The network transport's link number `index`.
    #[inline]
    pub fn network(index: u32) -> Self {
        Self { reach: Reach::Network, index }
    }
}

/// A transport's name for a transfer: one that a peer began, or a send that can be cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The link it came on.
    pub link: Link,
    /// The transport's own number for it.
    pub handle: u64,
}

/// The two steps of taking back a send that has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cancel {
    /// Asks the receiver to drop the message, unless it has been matched.
    Ask,
    /// The receiver has not answered. The send ends now, unless all of its bytes have left.
    Force,
}

/// The link has no room now. Nothing was done, and the core will ask again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Busy;

bitflags::bitflags! {
    /// What a poll found.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Progress: u8 {
        /// Something moved.
        const WORKED = 1;
        /// Peers wait for something that could not leave yet, so another poll must follow even
        /// if the application makes no further call.
        const TX_PENDING = 1 << 1;
    }
}
