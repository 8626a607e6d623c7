//! Sends a CUDA buffer to a second process, which receives it into GPU memory of its own.

use std::env;
use std::error::Error;
use std::process::Command;

use weft::cudarc::driver::CudaContext;
use weft::{Endpoint, Filter};

const TENSOR: u64 = 1;
const ELEMENTS: usize = 1 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let values: Vec<f32> = (0..ELEMENTS).map(|index| index as f32).collect();
    let stream = CudaContext::new(0)?.new_stream()?;
    let mut endpoint = Endpoint::open()?;

    if let Some(receiver) = env::args().nth(1) {
        let receiver = endpoint.add_peer(receiver.parse()?)?;
        // The upload is only queued. The send waits for it.
        let tensor = stream.clone_htod(&values)?;
        let sending = endpoint.send(receiver, TENSOR, tensor)?;
        endpoint.wait(sending)?;
        return Ok(());
    }

    let mut sender =
        Command::new(env::current_exe()?).arg(endpoint.address().to_string()).spawn()?;
    let receiving = endpoint.receive(Filter::tag(TENSOR), stream.alloc_zeros::<f32>(ELEMENTS)?)?;
    let (tensor, message) = endpoint.wait(receiving)?;

    let received = stream.clone_dtoh(&tensor)?;
    stream.synchronize()?;
    assert!(received == values);
    drop(endpoint);
    assert!(sender.wait()?.success());
    println!("received {} bytes into GPU memory", message.len);
    Ok(())
}
