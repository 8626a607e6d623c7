//! The statuses with which an EFA card ends a request.

use std::fmt;

macro_rules! statuses {
    ($($number:literal $name:ident $meaning:literal $usual_cause:literal;)*) => {
        /// Why an EFA card failed a request. It displays with its number and its usual cause.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum CardStatus {
            $(#[doc = $meaning] $name,)*
            /// One that is newer than Weft.
            Unknown,
        }

        impl CardStatus {
            /// The status that the card reports as `number`, which is verbs' `vendor_err`.
            pub fn new(number: u32) -> Self {
                match number {
                    $($number => Self::$name,)*
                    _ => Self::Unknown,
                }
            }
        }

        impl fmt::Display for CardStatus {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$name => concat!("EFA status ", $number, ", ", $meaning, ": ", $usual_cause),)*
                    Self::Unknown => "an EFA status that Weft does not know; FI_LOG_LEVEL=warn shows it",
                })
            }
        }
    };
}

statuses! {
    1 Flushed "flushed" "this queue pair has failed; see dmesg";
    2 InternalError "internal error" "the card or its firmware has failed; see dmesg";
    3 Unsupported "unsupported operation" "the driver offers more than the card has";
    4 BadAddressHandle "invalid address handle" "the card was reset";
    5 BadLocalKey "invalid local key" "a buffer was freed while it was registered";
    6 TooLong "message too long" "the card's MTU is less than it reported";
    7 BadRemoteKey "invalid remote key" "the peer has closed the region, or never had it";
    8 Aborted "reset by the peer" "the peer's process ended";
    9 NoQueuePair "no such queue pair" "the peer has gone, or its queue pair has failed";
    10 NotReady "receiver not ready" "the peer does not poll";
    11 ReceiveTooShort "receive too short" "the two cards have different MTUs";
    12 BadResponse "unexpected response" "the peer's card has failed";
    13 Unresponsive "the peer went silent" "its host or the network has failed";
    14 UnknownPeer "the peer has no address handle" "it has dropped this endpoint's address";
    15 Unreachable "the peer never answered" "the security group must allow all traffic to and from itself, within one zone";
    18 FeatureMismatch "feature mismatch" "the peer's card or queue pair lacks the operation";
}
