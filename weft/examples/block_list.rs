//! Moves scattered blocks between two processes, as a paged KV cache moves, and prints the speed.
//!
//! usage: block_list cuda|host PROVIDER [BLOCKS [BYTES]]

use std::env;
use std::error::Error;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft::cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use weft::{Access, Block, BufferMut, Endpoint, Filter, Notification, Provider, Remote};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Tells the second process where the first one is: its address, a space, and its region's key.
const OWNER: &str = "BLOCK_LIST_OWNER";
const DONE: u64 = 1;
const ROUNDS: usize = 21;

/// Where the caches are.
trait Memory {
    type Cache: BufferMut;
    fn load(&self, bytes: Vec<u8>) -> Result<Self::Cache>;
    fn bytes(&self, cache: Self::Cache) -> Result<Vec<u8>>;
}

struct Host;

impl Memory for Host {
    type Cache = Vec<u8>;

    fn load(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        Ok(bytes)
    }

    fn bytes(&self, cache: Vec<u8>) -> Result<Vec<u8>> {
        Ok(cache)
    }
}

struct Gpu(Arc<CudaStream>);

impl Memory for Gpu {
    type Cache = CudaSlice<u8>;

    fn load(&self, bytes: Vec<u8>) -> Result<CudaSlice<u8>> {
        let mut cache = weft::alloc_shareable(&self.0, bytes.len())?;
        self.0.memcpy_htod(&bytes, &mut cache)?;
        Ok(cache)
    }

    fn bytes(&self, cache: CudaSlice<u8>) -> Result<Vec<u8>> {
        let bytes = self.0.clone_dtoh(&cache)?;
        self.0.synchronize()?;
        Ok(bytes)
    }
}

/// Blocks at every other page of both caches, in two different orders.
fn scatter(count: usize, len: usize) -> Vec<Block> {
    let mut random = fastrand::Rng::with_seed(1);
    let [local, remote] = [(); 2].map(|()| {
        let mut offsets: Vec<_> = (0..count).map(|page| 2 * page * len).collect();
        random.shuffle(&mut offsets);
        offsets
    });
    local
        .into_iter()
        .zip(remote)
        .map(|(local, remote)| Block { local, remote: remote as u64, len })
        .collect()
}

fn contents(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(2).fill(&mut bytes);
    bytes
}

/// What a cache of zeros holds once each block has been copied to its `place` in it.
fn expected(blocks: &[Block], size: usize, place: impl Fn(&Block) -> usize) -> Vec<u8> {
    let (source, mut bytes) = (contents(size), vec![0; size]);
    for block in blocks {
        bytes[place(block)..][..block.len].copy_from_slice(&source[block.local..][..block.len]);
    }
    bytes
}

/// Lets the second process write and read an empty cache, and checks what it has written.
fn own(memory: impl Memory, mut endpoint: Endpoint, blocks: &[Block], size: usize) -> Result {
    let region = endpoint
        .open_region(memory.load(vec![0; size])?, Access::ReadWrite)
        .map_err(|failed| failed.error)?;
    let owner = format!("{} {}", endpoint.address(), region.key());
    let mut user =
        Command::new(env::current_exe()?).args(env::args().skip(1)).env(OWNER, owner).spawn()?;
    for _ in 0..2 * ROUNDS {
        let notified = endpoint.receive(Filter::tag(DONE), Vec::<u8>::new())?;
        // It stops if the other process has failed.
        while !endpoint.wait_timeout(&notified, Duration::from_millis(100)) {
            assert!(user.try_wait()?.is_none_or(|status| status.success()));
        }
        endpoint.wait(notified)?;
    }
    let found = memory.bytes(endpoint.close_region(region))?;
    assert!(
        found == expected(blocks, size, |block| block.remote as usize),
        "the writes went wrong"
    );
    assert!(user.wait()?.success());
    Ok(())
}

/// Writes the blocks, reads them back into another cache, and checks that.
fn use_remote(
    memory: impl Memory,
    mut endpoint: Endpoint,
    owner: &str,
    blocks: &[Block],
    size: usize,
) -> Result {
    let (address, key) = owner.split_once(' ').ok_or("the owner has no key")?;
    let remote =
        Remote { peer: endpoint.add_peer(address.parse()?)?, key: key.parse()?, offset: 0 };
    let notification = Some(Notification { tag: DONE, payload: &[] });

    let caches = [memory.load(contents(size))?, memory.load(vec![0; size])?];
    for (name, mut cache) in ["write", "read"].into_iter().zip(caches) {
        let start_list =
            if name == "write" { Endpoint::write_blocks } else { Endpoint::read_blocks };
        let mut seconds = Vec::new();
        for _ in 0..ROUNDS {
            let start = Instant::now();
            let pending = start_list(&mut endpoint, remote, cache, blocks, notification);
            cache = pending
                .and_then(|pending| endpoint.wait(pending))
                .map_err(|failed| failed.error)?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        seconds.sort_by(f64::total_cmp);
        let (median, bytes) = (seconds[ROUNDS / 2], size as f64 / 2.0);
        println!("{name}: {:.0} µs, {:.2} GB/s", median * 1e6, bytes / median / 1e9);
        if name == "read" {
            assert!(
                memory.bytes(cache)? == expected(blocks, size, |block| block.local),
                "the reads went wrong"
            );
        }
    }
    Ok(())
}

fn run(memory: impl Memory, provider: Provider, count: usize, len: usize) -> Result {
    let endpoint = Endpoint::builder().provider(provider).open()?;
    let (blocks, size) = (scatter(count, len), 2 * count * len);
    match env::var(OWNER) {
        Ok(owner) => use_remote(memory, endpoint, &owner, &blocks, size),
        Err(_) => own(memory, endpoint, &blocks, size),
    }
}

fn main() -> Result {
    const USAGE: &str = "usage: block_list cuda|host PROVIDER [BLOCKS [BYTES]]";
    let argument = |position| env::args().nth(position);
    let provider = argument(2).and_then(|name| Provider::named(&name)).ok_or(USAGE)?;
    let count = argument(3).map_or(Ok(4096), |count| count.parse())?;
    let len = argument(4).map_or(Ok(32 << 10), |len| len.parse())?;
    match argument(1).as_deref() {
        Some("cuda") => run(Gpu(CudaContext::new(0)?.new_stream()?), provider, count, len),
        Some("host") => run(Host, provider, count, len),
        _ => Err(USAGE.into()),
    }
}
