//! cudarc slices, on the stand-in for CUDA, whose copies happen as late as they can.

use weft::cudarc::driver::CudaContext;
use weft::{Endpoint, Filter, Provider};
use weft_stand_ins::StandIn;

#[test]
fn work_queued_on_any_stream_comes_before_the_transfer() {
    weft_stand_ins::run(&[StandIn::Cuda], |_| {
        let context = CudaContext::new(0).unwrap();
        let [home, other] = [(); 2].map(|()| context.new_stream().unwrap());
        let mut endpoint = Endpoint::builder().provider(Provider::Shm).open().unwrap();
        let myself = endpoint.add_peer(endpoint.address()).unwrap();

        let values: Vec<u32> = (1..=100_000).collect();
        let mut source = home.alloc_zeros::<u32>(values.len()).unwrap();
        other.memcpy_htod(&values, &mut source).unwrap();
        let sink = home.alloc_zeros::<u32>(values.len()).unwrap();

        let receiving = endpoint.receive(Filter::ANY, sink).unwrap();
        let sending = endpoint.send(myself, 1, source).unwrap();
        let (sink, _) = endpoint.wait(receiving).unwrap();
        endpoint.wait(sending).unwrap();

        let received = other.clone_dtoh(&sink).unwrap();
        context.synchronize().unwrap();
        assert!(received == values);
    });
}
