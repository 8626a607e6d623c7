//! Lists of blocks, such as the pages of a KV cache, that are written or read as one operation.

use weft_fabric::{BlockList, Header, ListAction, RmaIov};

use crate::requests::Entry;
use crate::{Buffer, BufferMut, Endpoint, Failed, Pending, Remote};

/// One piece of a list. All three numbers are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Where it starts in the buffer.
    pub local: usize,
    /// Where it starts at the peer, counted from the [`Remote`] that the list is given.
    pub remote: u64,
    /// Its length.
    pub len: usize,
}

/// A message that tells the peer that all the blocks of a list have been moved. The peer receives
/// it like any other. It is not sent if a block fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notification<'a> {
    /// Its tag.
    pub tag: u64,
    /// Its bytes, of which there may be up to 4 KiB.
    pub payload: &'a [u8],
}

impl Endpoint {
    /// Starts to copy blocks of `buffer` into a peer's region. It completes once they are all there,
    /// and the notification is too.
    ///
    /// The blocks move in no particular order. If one fails, any of the others may have been written.
    pub fn write_blocks<B: Buffer>(
        &mut self,
        to: Remote,
        buffer: B,
        blocks: &[Block],
        notification: Option<Notification>,
    ) -> Result<Pending<B>, Failed<B>> {
        self.access_blocks(ListAction::Write, to, buffer, blocks, notification)
    }

    /// Starts to fill blocks of `buffer` from a peer's region, on the same terms as
    /// [`write_blocks`](Self::write_blocks). The notification tells the peer that it may reuse them.
    pub fn read_blocks<B: BufferMut>(
        &mut self,
        from: Remote,
        buffer: B,
        blocks: &[Block],
        notification: Option<Notification>,
    ) -> Result<Pending<B>, Failed<B>> {
        self.access_blocks(ListAction::Read, from, buffer, blocks, notification)
    }

    fn access_blocks<B: Buffer>(
        &mut self,
        action: ListAction,
        Remote { peer, key, offset }: Remote,
        buffer: B,
        blocks: &[Block],
        notification: Option<Notification>,
    ) -> Result<Pending<B>, Failed<B>> {
        let block = |&Block { local, remote, len }: &Block| weft_fabric::Block {
            offset: local,
            // No region reaches the highest address, so the peer refuses one that overflows.
            remote: RmaIov::new(offset.saturating_add(remote), len, key),
        };
        let notification =
            notification.map(|Notification { tag, payload }| weft_fabric::Notification {
                header: Header { tag: Some(tag), data: None },
                payload: payload.to_vec(),
            });
        let request = self.lend(Entry::Transfer, buffer, |this, buffer, context| {
            let blocks = blocks.iter().map(block).collect();
            this.core.post_list(BlockList {
                to: peer.0,
                action,
                buffer,
                blocks,
                notification,
                context,
            })
        });
        request.map(Pending::of_buffer)
    }
}
