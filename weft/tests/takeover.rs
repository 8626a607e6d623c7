//! How long background progress leaves an endpoint to a program that has just polled.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use weft::{Endpoint, Provider};

/// The most that any timer of this process has left to run, as the kernel reports it.
fn longest_timer() -> Duration {
    let left = |info: String| {
        let (value, _) = info.split_once("it_value: (")?.1.split_once(')')?;
        let (seconds, nanos) = value.split_once(", ")?;
        Some(Duration::new(seconds.parse().ok()?, nanos.parse().ok()?))
    };
    let files = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
    files.filter_map(|file| left(fs::read_to_string(file.path()).ok()?)).max().unwrap_or_default()
}

/// Polls until it has seen the timer with more than `least` left. It may never have more than `most`.
fn expect_timer(least: Duration, most: Duration) {
    let endpoint = Endpoint::builder().provider(Provider::Shm).open_shared().unwrap();
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        endpoint.progress().unwrap();
        let left = longest_timer();
        assert!(left <= most && Instant::now() < deadline, "the timer has {left:?} left");
        if left > least {
            return;
        }
    }
}

#[test]
fn a_shared_endpoint_has_its_own_default_and_obeys_the_setting() {
    let [usual, shared, set] = [60, 500, 50_000].map(Duration::from_micros);
    if env::var_os("FI_WEFT_TAKEOVER").is_some() {
        return expect_timer(shared, set);
    }
    expect_timer(usual, shared);
    let child = Command::new(env::current_exe().unwrap()).env("FI_WEFT_TAKEOVER", "50ms").output();
    assert!(child.as_ref().unwrap().status.success(), "{child:?}");
}
