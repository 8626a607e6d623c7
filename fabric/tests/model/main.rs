//! Drives a whole endpoint from both sides, and checks each step against a model made of lists.

mod mock;
#[path = "../support/mock_transport.rs"]
mod mock_transport;
mod world;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use weft_fabric::Probe;
use world::{PEERS, Selection, World};

#[derive(Clone, Debug)]
enum Step {
    /// A message comes eagerly or, given its share of early bytes, as an RTS.
    Arrive {
        peer: usize,
        tag: Option<u64>,
        len: usize,
        early: Option<usize>,
    },
    /// More bytes of a rendezvous message come.
    Feed(Index, usize),
    Post(Selection, usize),
    Probe(Selection, Probe),
    ReceiveClaimed(Index, usize),
    Cancel(Index),
    Send {
        peer: usize,
        fence: bool,
    },
    Acknowledge(Index),
    SetBusy(bool),
    Lose(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let (peer, len, index) = (0..PEERS, 0..100usize, any::<Index>);
    let tag = prop::option::weighted(0.8, 0..4u64);
    let selection = (prop::option::of(peer.clone()), tag.clone(), 0..4u64)
        .prop_map(|(from, tag, ignore)| Selection { from, tag, ignore });
    let probe = prop::sample::select(&[Probe::Peek, Probe::Claim, Probe::Discard]);
    prop_oneof![
        60 => (peer.clone(), tag, len.clone(), prop::option::of(0..150usize))
            .prop_map(|(peer, tag, len, early)| Step::Arrive { peer, tag, len, early }),
        80 => (index(), 1..50usize).prop_map(|(which, len)| Step::Feed(which, len)),
        50 => (selection.clone(), len.clone()).prop_map(|(selection, len)| Step::Post(selection, len)),
        15 => (selection, probe).prop_map(|(selection, probe)| Step::Probe(selection, probe)),
        6 => (index(), len).prop_map(|(which, len)| Step::ReceiveClaimed(which, len)),
        6 => index().prop_map(Step::Cancel),
        20 => (peer.clone(), prop::bool::weighted(0.2)).prop_map(|(peer, fence)| Step::Send { peer, fence }),
        20 => index().prop_map(Step::Acknowledge),
        6 => any::<bool>().prop_map(Step::SetBusy),
        1 => peer.prop_map(Step::Lose),
    ]
}

fn play(steps: impl IntoIterator<Item = Step>) -> World {
    let mut world = World::new();
    for step in steps {
        match step {
            Step::Arrive { peer, tag, len, early } => world.arrive(peer, tag, len, early),
            Step::Feed(which, len) => world.feed(which, len),
            Step::Post(selection, len) => world.post(selection, len),
            Step::Probe(selection, probe) => world.probe(selection, probe),
            Step::ReceiveClaimed(which, len) => world.receive_claimed(which, len),
            Step::Cancel(which) => world.cancel(which),
            Step::Send { peer, fence } => world.send(peer, fence),
            Step::Acknowledge(which) => world.acknowledge(which),
            Step::SetBusy(is_busy) => world.set_busy(is_busy),
            Step::Lose(peer) => world.lose(peer),
        }
        world.compare();
    }
    world
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_endpoint_does_what_the_model_does(steps in prop::collection::vec(step(), 0..300)) {
        play(steps.into_iter().chain((0..PEERS).map(Step::Lose)));
    }

    #[test]
    fn a_receive_may_be_posted_while_its_message_is_half_there(
        before in 1..60usize, early in 60..=80usize, room in 0..100usize, only in any::<Index>(),
    ) {
        let world = play([
            Step::Arrive { peer: 0, tag: Some(1), len: 80, early: Some(early) },
            Step::Feed(only, before),
            Step::Post(Selection { from: None, tag: Some(1), ignore: 0 }, room),
            Step::Feed(only, 80),
        ]);
        prop_assert_eq!(world.bytes_checked, room.min(80));
    }
}
