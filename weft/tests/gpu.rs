//! cudarc slices, on the stand-in for CUDA, whose copies happen as late as they can.

use weft::cudarc::driver::{CudaContext, DevicePtr};
use weft::{Access, Endpoint, Filter, Provider, RawBuffer, Remote, StreamMarker};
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

#[test]
fn a_gpu_region_stays_usable_and_lent_memory_waits_for_its_marker() {
    weft_stand_ins::run(&[StandIn::Cuda], |_| {
        let context = CudaContext::new(0).unwrap();
        let stream = context.new_stream().unwrap();
        let mut endpoint = Endpoint::builder().provider(Provider::Shm).open().unwrap();
        let peer = endpoint.add_peer(endpoint.address()).unwrap();
        let cache = weft::alloc_shareable::<u32>(&stream, 1000).unwrap();
        let mut region = endpoint.open_region(cache, Access::ReadWrite).unwrap();
        let remote = Remote { peer, key: region.key(), offset: 0 };

        let values: Vec<u32> = (1..=1000).collect();
        let mut source = weft::alloc_shareable::<u32>(&stream, 1000).unwrap();
        stream.memcpy_htod(&values, &mut source).unwrap();
        let address = source.device_ptr(&stream).0 as usize;
        // SAFETY: the slice owns the memory, and the marker waits for its upload.
        let source = unsafe { RawBuffer::new(address, 4000, source) }.unwrap();
        let mut marker = StreamMarker::beside(source.registration().unwrap()).unwrap();
        // SAFETY: the stream is live, and of that context.
        unsafe { marker.mark(stream.cu_stream() as usize) }.unwrap();
        while !marker.is_passed().unwrap() {}

        // An idle stream is passed without giving the GPU anything to do.
        let events = weft_stand_ins::calls("cuEventRecord");
        // SAFETY: as above.
        unsafe { marker.mark(stream.cu_stream() as usize) }.unwrap();
        assert!(marker.is_passed().unwrap());
        assert_eq!(weft_stand_ins::calls("cuEventRecord"), events);

        let writing = endpoint.write(remote, source).unwrap();
        endpoint.wait(writing).unwrap();
        let written = stream.clone_dtoh(&region.view()).unwrap();
        stream.memcpy_htod(&[7], &mut region.view_mut().slice_mut(..1)).unwrap();
        stream.synchronize().unwrap();
        assert!(written == values);
        let reading = endpoint.read(remote, vec![0u32; 2]).unwrap();
        assert_eq!(endpoint.wait(reading).unwrap(), [7, 2]);
    });
}
