//! What the two ends of a GPU copy need from their connection.

use weft_os::Fd;
use weft_prov_util::channel::Pipe;

use crate::segment::Segment;

/// The sending half of a shared-memory connection.
pub trait SegmentPipe: Pipe {
    fn segment(&self) -> &Segment;

    /// Where descriptors travel.
    fn socket(&self) -> &Fd;

    /// Whether the kernel says that the peer is this very process.
    fn is_same_process(&self) -> bool;
}
