//! Both sides of the matcher against a list that is simply searched from the front.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Arrive(Label),
    Post(Pattern),
    Fail(PeerId),
}

fn peer() -> impl Strategy<Value = PeerId> {
    (0..3usize).prop_map(PeerId::new)
}

/// Bursts of one kind, so that both queues get deep enough to be hashed.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let ignore = prop::sample::select(vec![0, 0, 0, 1, 2, 6, 1 << 40, u64::MAX]);
    let arrive = (peer(), 0..24u64).prop_map(|(peer, tag)| Step::Arrive(Label { peer, tag }));
    let post = (prop::option::of(peer()), 0..24u64, ignore)
        .prop_map(|(peer, tag, ignore)| Step::Post(Pattern { peer, tag, ignore }));
    let burst = prop_oneof![
        8 => prop::collection::vec(arrive, 1..300),
        8 => prop::collection::vec(post, 1..300),
        1 => peer().prop_map(|peer| vec![Step::Fail(peer)]),
    ];
    prop::collection::vec(burst, 1..16).prop_map(|bursts| bursts.concat())
}

fn fits(pattern: &Pattern, label: &Label) -> bool {
    let from_them = pattern.peer.is_none() || pattern.peer == Some(label.peer);
    from_them && pattern.tag & !pattern.ignore == label.tag & !pattern.ignore
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn pairs_as_a_plain_search_would(steps in steps()) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let (mut receives, mut messages) = (Vec::new(), Vec::new());
        for (number, step) in steps.into_iter().enumerate() {
            match step {
                Step::Arrive(label) => {
                    let expected = receives.iter().position(|(pattern, _)| fits(pattern, &label));
                    let found = posted.find(label).map(|at| posted.queue.take(at));
                    prop_assert_eq!(found, expected.map(|at| receives.remove(at)));
                    if found.is_none() {
                        unexpected.queue.push((label, number));
                        messages.push((label, number));
                    }
                }
                Step::Post(pattern) => {
                    let expected = messages.iter().position(|(label, _)| fits(&pattern, label));
                    let found = unexpected.find(pattern).map(|at| unexpected.queue.take(at));
                    prop_assert_eq!(found, expected.map(|at| messages.remove(at)));
                    if found.is_none() {
                        posted.queue.push((pattern, number));
                        receives.push((pattern, number));
                    }
                }
                Step::Fail(peer) => {
                    let directed = |(pattern, _): &(Pattern, usize)| pattern.peer == Some(peer);
                    let expected: Vec<_> = receives.extract_if(.., |r| directed(r)).collect();
                    prop_assert_eq!(posted.queue.take_all(directed), expected);
                }
            }
        }
    }
}
