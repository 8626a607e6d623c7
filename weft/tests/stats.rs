//! The lines of `FI_WEFT_STATS`.

use std::process::Command;

use weft::{Endpoint, Provider};

/// Closes one endpoint, and exits with another open.
fn child() -> ! {
    let open = || Endpoint::builder().provider(Provider::Weft).open().unwrap();
    let (idle, mut busy) = (open(), open());
    drop(idle);
    let myself = busy.add_peer(busy.address()).unwrap();
    let sending = busy.send(myself, 1, b"hello".to_vec()).unwrap();
    busy.wait(sending).unwrap();
    std::process::exit(0)
}

#[test]
fn a_process_opens_with_one_line_and_each_endpoint_ends_with_one() {
    if std::env::var_os("WEFT_TEST_CHILD").is_some() {
        child();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env_clear().arg("--nocapture").env("WEFT_TEST_CHILD", "yes").env("PMI_RANK", "3");
    let output = command.env("FI_WEFT_STATS", "1").env("FI_WEFT_IFACE", "lo").output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    let lines: Vec<_> =
        text.lines().filter_map(|line| Some(line.split_once(" rank=3 ")?.1)).collect();

    let [opening, idle, busy] = lines[..] else { panic!("{text}") };
    assert_eq!([opening, idle], ["provider=weft interface=lo", "no traffic"]);
    assert!(busy.contains("shm_operations=") && !busy.contains("=0"), "{busy}");
}
