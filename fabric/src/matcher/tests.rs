//! Both sides of the matcher against a list that is simply searched from the front.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Arrive(Label),
    Post(Pattern),
    Fail(PeerId),
    /// Takes the receive that was posted this many steps ago.
    Cancel(usize),
    SetBlocked(bool),
}

fn peer() -> impl Strategy<Value = PeerId> {
    (0..3usize).prop_map(PeerId::new)
}

/// Bursts of one kind, so that both queues get deep enough to be hashed.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let usual = prop::sample::select(vec![0, 0, 0, 1, 2, 6, 1 << 40, u64::MAX]);
    // More masks than there are groups.
    let ignore =
        prop_oneof![3 => usual, 1 => (0..4u64, 0..64u32).prop_map(|(low, bit)| low | 1 << bit)];
    let arrive = (peer(), 0..24u64).prop_map(|(peer, tag)| Step::Arrive(Label { peer, tag }));
    let post = (prop::option::of(peer()), 0..24u64, ignore)
        .prop_map(|(peer, tag, ignore)| Step::Post(Pattern { peer, tag, ignore }));
    let burst = prop_oneof![
        8 => prop::collection::vec(arrive, 1..300),
        8 => prop::collection::vec(post, 1..300),
        2 => prop::collection::vec((0..300usize).prop_map(Step::Cancel), 1..50),
        2 => any::<bool>().prop_map(|is_blocked| vec![Step::SetBlocked(is_blocked)]),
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
                Step::Cancel(age) => {
                    let id = number.saturating_sub(age);
                    let expected = receives.iter().position(|&(_, number)| number == id);
                    let found = posted.queue.find_by_id(id, |&(_, number)| Some(number));
                    prop_assert_eq!(found.map(|at| posted.queue.take(at)), expected.map(|at| receives.remove(at)));
                }
                Step::SetBlocked(is_blocked) => {
                    posted.queue.set_blocked(is_blocked);
                    prop_assert!(!is_blocked || posted.queue.oldest().is_none());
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

#[test]
fn taking_all_by_id_from_the_back_looks_at_each_only_a_few_times() {
    const COUNT: usize = 10_000;
    let (mut queue, looks) = (Queue::default(), std::cell::Cell::new(0));
    (0..COUNT).for_each(|id| queue.push(id));
    for id in (0..COUNT).rev() {
        let found = queue.find_by_id(id, |&id| {
            looks.set(looks.get() + 1);
            Some(id)
        });
        assert_eq!(found.map(|position| queue.take(position)), Some(id));
    }
    assert!(looks.get() < 10 * COUNT, "{} looks", looks.get());
}

/// Widening a group is what costs a new index.
#[test]
fn masks_that_were_used_before_widen_no_group() {
    let ignores = (0..64).flat_map(|bit| [1 << bit, (1 << bit) - 1, u64::MAX << bit]);
    let masks = ignores.flat_map(|ignore| [true, false].map(|directed| Mask { directed, ignore }));
    let mut groups = MaskGroups::default();
    assert!(masks.clone().filter(|&mask| groups.join(mask).1).count() > 0);
    for mask in masks {
        let (group, is_wider) = groups.join(mask);
        assert!(!is_wider && groups.unions[group].ignore & mask.ignore == mask.ignore);
    }
}
